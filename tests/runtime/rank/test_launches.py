"""What a process is told about the run that it is part of."""

import json

import pytest

VARIABLES = "import json, os; print(json.dumps(dict(os.environ)))"
OF_A_DISTRIBUTED_RUN = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"}
ALL_REDUCE = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
print(f"sum {total.item():.0f}")
dist.destroy_process_group()
"""
# As nanoGPT does.
RANK_MEANS_NCCL = """
import os, torch.distributed as dist
if "RANK" in os.environ:
    dist.init_process_group("nccl")
"""
FUNCTION = """
import os, submitit, computeai_hpc

def look():
    place = submitit.JobEnvironment()
    return "LOCAL_RANK" in os.environ, place.global_rank, place.num_tasks

for tasks in (1, 2):
    executor = computeai_hpc.Executor("logs")
    executor.update_parameters(gpus_per_node=tasks, tasks_per_node=tasks)
    print(executor.submit(look).results())
"""


@pytest.mark.parametrize(
    ("options", "is_distributed", "jax_devices"),
    [
        ("--gpus 1", True, None),
        ("--gpus 4", True, None),
        ("--gpus 4 --ntasks 2", True, "0,1"),
        ("--gpus 4 --ntasks 1", False, "0,1,2,3"),
        ("--gpus 4 --launcher none", False, "0,1,2,3"),
        ("--nodes 2 --launcher none", False, None),
    ],
)
def test_one_process_is_not_dressed_up_as_a_distributed_run(alice, options, is_distributed, jax_devices):
    alice.run(*options.split(), "--wait", "python", "-c", VARIABLES)
    variables = json.loads(alice.log())
    assert OF_A_DISTRIBUTED_RUN & variables.keys() == (OF_A_DISTRIBUTED_RUN if is_distributed else set())
    assert variables.get("JAX_LOCAL_DEVICE_IDS") == jax_devices
    assert {"NODE_RANK", "MASTER_ADDR", "MASTER_PORT"} <= variables.keys()


def test_nor_is_an_executors_single_task(alice, lab):
    printed = alice.shell(f"{lab.tool}/bin/python", alice.write("submit.py", FUNCTION)).stdout
    assert printed.splitlines() == ["[(False, 0, 1)]", "[(True, 0, 2), (True, 1, 2)]"]


def test_why_names_the_launcher_that_a_script_needs(alice, lab):
    alice.write("nano.py", RANK_MEANS_NCCL)
    alice.run("--python", lab.python, "--wait", "nano.py", status=1)
    assert "--launcher none" in alice("why", "job").stdout
    alice("resume", "job", "--launcher", "none", "--wait")
    alice.write("sum.py", ALL_REDUCE)
    failed = alice.run("--gpus", 2, "--ntasks", 1, "--python", lab.python, "--wait", "sum.py", name="sum", status=1)
    alice(*failed["next"].partition(",")[0].split()[1:], "--wait")
    assert "sum 2" in alice.log(name="sum")


@pytest.mark.parametrize("master_addr", ["{address}", "{hostname}"])
def test_torchrun_with_c10d_on_two_nodes(alice, lab, master_addr):
    alice.configure(f'master_addr = "{master_addr}"')
    torchrun = ["python", "-m", "torch.distributed.run", "--rdzv_backend", "c10d"]
    alice.run("--nodes", 2, "--python", lab.python, *torchrun, alice.write("sum.py", ALL_REDUCE))
    alice.wait()
    assert "sum 2" in alice.log()


def test_nodes_that_start_their_own_ranks_each_add_to_one_checkpoint(alice):
    script = """
        import os, computeai
        with computeai.checkpoint("epoch_0") as folder:
            folder.mkdir()
            (folder / f"part-{os.environ['NODE_RANK']}").touch()
        """
    alice.run("--nodes", 2, "--launcher", "none", "--wait", alice.write("parts.py", script))
    assert sorted(path.name for path in (alice.folder("checkpoints") / "epoch_0").iterdir()) == ["part-0", "part-1"]
