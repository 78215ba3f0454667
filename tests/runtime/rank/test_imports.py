import subprocess
import sys
from pathlib import Path

import msgspec

from tests.support import CHECKOUT


def test_a_launcher_imports_nothing_that_only_a_few_ranks_need():
    folders = [str(CHECKOUT), str(Path(msgspec.__file__).parent.parent)]
    code = f"import sys; sys.path += {folders}; import computeai_hpc.runtime.rank.main; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-I", "-S", "-c", code], text=True).split()
    assert "computeai_hpc.common.log" in modules
    assert not {"logging", "shutil", "computeai_hpc.runtime.supervisor"} & set(modules)
