"""Start a shard of `infer` from the job's copy of computeai, which after an upgrade and a `resume` is another."""

import os
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    injected = Path(os.environ["PYTHONPATH"].partition(":")[0])  # It is computeai_hpc/runtime/inject in that copy.
    sys.argv[1:1] = ["service", "computeai_hpc.recipes.inference.shard.main"]
    runpy.run_path(str(injected.parents[2] / "start.py"), run_name="__main__")
