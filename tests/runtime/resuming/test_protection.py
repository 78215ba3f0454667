"""The probe keeps the previous version of whatever is saved over, until the new one is whole."""

import os
import pickle
import shutil
import textwrap

import pytest

from tests.runtime.resuming.support import PRELUDE, interrupt, interrupted, names_in, start
from tests.support import until


@pytest.mark.parametrize("name", ["last.safetensors", "best.safetensors"])
def test_a_file_of_any_size_comes_back(user, name):
    script = """
        import json, struct
        def write(epoch, share):
            size = 2_500_000_000
            header = {"__metadata__": {"epoch": str(epoch)}, "w": {"dtype": "U8", "data_offsets": [0, size]}}
            header = json.dumps(header).encode()
            with open(f"{CK}/{sys.argv[1]}", "wb") as file:
                file.write(struct.pack("<Q", len(header)) + header)
                file.truncate(8 + len(header) + int(size * share))
        if ATTEMPT == 1:
            for epoch, share in enumerate([1, 1, 1, 0.5]):
                write(epoch, share)
            pause()
        print(open(given()[0], "rb").read(60))
        """
    job = interrupted(user, script, words=[name])
    assert '"epoch": "2"' in user.log() and job["attempts"][1]["origin"] == f"from {name}"
    assert f"put back {user.folder('checkpoints')}/{name}" in user("status", "job").stdout
    assert names_in(user.folder("checkpoints")) == [name] and not (user.folder("job") / "tasks/0/previous").exists()


def test_the_epoch_whose_best_file_was_cut_short_is_done_again(user):
    script = """
        losses = [0.9, 0.5, 0.3, 0.4]
        done, best = load(given()[0]) if given()[0] else (-1, 9)
        for epoch in range(done + 1, 4):
            is_better, best = losses[epoch] < best, min(best, losses[epoch])
            save((epoch, best), f"{CK}/last.pt")
            if is_better:
                save((epoch, best), f"{CK}/best.pt", whole=(epoch, ATTEMPT) != (2, 1))
            if epoch == 2:
                pause()
        print("best is", load(f"{CK}/best.pt"))
        """
    interrupted(user, script)
    assert "best is (2, 0.3)" in user.log()


@pytest.mark.parametrize("last_act", ['open(f"{CK}/optimizer.pt", "wb").close()', "pass"])
def test_a_model_and_its_optimizer_stay_of_one_epoch(user, last_act):
    script = f"""
        if ATTEMPT == 1:
            for epoch in range(2):
                save(epoch, f"{{CK}}/model.pt")
                save(epoch, f"{{CK}}/optimizer.pt")
            save(2, f"{{CK}}/model.pt")
            {last_act}
            pause()
        print("loaded", load(given()[0]), load(f"{{CK}}/optimizer.pt"))
        """
    interrupted(user, script)
    assert "loaded 1 1" in user.log()


@pytest.mark.parametrize("beside", ["optimizer.pt", "scaler.pkl"])
def test_a_final_save_of_the_model_alone_stays(user, beside):
    script = f"""
        for epoch in range(4):
            save(epoch, f"{{CK}}/model.pt")
            save(epoch, f"{{CK}}/{beside}")
        save("final", f"{{CK}}/model.pt")
        """
    user.write("script.py", PRELUDE + textwrap.dedent(script))
    user.run("--wait", "--no-register", "sh", "-c", "python script.py; exit 1", status=1)
    assert pickle.loads((user.folder("checkpoints") / "model.pt").read_bytes()) == "final"


def test_the_parts_of_two_ranks_stay_of_one_epoch(user):
    script = """
        import torch, torch.distributed as distributed
        distributed.init_process_group("gloo")
        rank, weight = distributed.get_rank(), torch.nn.Parameter(torch.ones(1))
        optimizer = torch.optim.SGD([weight], 0.1)
        for epoch in range(3 * (ATTEMPT == 1)):
            distributed.barrier()
            optimizer.step()
            if (epoch, rank) != (2, 1):
                torch.save({"epoch": epoch, "optimizer": optimizer.state_dict()}, f"{CK}/last_rank{rank}.pt")
        distributed.barrier()
        pause()
        print("loaded", torch.load(given()[0])["epoch"])
        distributed.destroy_process_group()
        """
    interrupted(user, script, "--ntasks", 2)
    assert "loaded 1" in user.log() and "loaded 1" in user.log("--rank", 1)


def test_a_distributed_checkpoint_that_is_saved_over_is_never_a_mixture(user):
    script = """
        import torch, torch.distributed as distributed, torch.distributed.checkpoint as dcp
        distributed.init_process_group("gloo")
        rank = distributed.get_rank()

        class Late(dcp.FileSystemWriter):
            def write_data(self, plan, planner):
                while rank == 1 and step == 200 and not os.path.exists("written"):
                    time.sleep(0.05)
                if rank == 1 and step == 200:
                    pause()
                result = super().write_data(plan, planner)
                result.wait()
                open("written" if step == 200 else "begun", "w").close()
                return result

        for step in (100, 200) * (ATTEMPT == 1):
            dcp.save({f"weight{rank}": torch.tensor(step)}, storage_writer=Late("checkpoint"))
        state = {f"weight{rank}": torch.tensor(0)}
        dcp.load(state, checkpoint_id="checkpoint")
        print("loaded", *state.values())
        distributed.destroy_process_group()  # Gloo's threads can abort a Python that exits while they still run.
        """
    start(user, script, "--ntasks", 2)
    user.until_logged("pausing", rank=1)
    user("requeue", "job")
    assert user.wait()["attempts"][1]["origin"] == "from checkpoint"
    assert "loaded tensor(100)" in user.log() and "loaded tensor(100)" in user.log("--rank", 1)


def test_a_job_that_is_cancelled_in_a_save_leaves_a_whole_file(user):
    start(user, 'save(1, f"{CK}/last.pt"); save(2, f"{CK}/last.pt", whole=False); pause()')
    user.until_logged("pausing")
    user("cancel", "job")
    until(lambda: user.status()["attempts"][0]["put_back"])
    assert [one["intact"] for one in user.json("checkpoints", "job")] == [True, False]


def test_the_script_sees_no_difference(user):
    script = """
        save(0, "last.pt")
        os.chmod("last.pt", 0o640)
        os.symlink("last.pt", "link.pt")
        save(1, "link.pt")
        os.link("last.pt", "twin.pt")
        save(2, "last.pt")
        print(oct(os.stat("last.pt").st_mode), os.path.islink("link.pt"), load("twin.pt"))
        """
    start(user, script, "--wait")
    start(user, script, "--wait", "--no-probe", name="plain")
    assert user.log() == user.log(name="plain") and "0o100640 True 2" in user.log()


def test_with_no_room_for_two_versions_the_save_goes_ahead_and_status_says_so(alice, lab):
    folder = lab.small_disk / "tight"
    size = shutil.disk_usage(lab.small_disk).free * 6 // 10
    script = """
        for epoch in range(2):
            save(bytes([epoch]) * int(sys.argv[2]), f"{sys.argv[1]}/last.pt")
        pause()
        """
    try:
        start(alice, script, words=[folder, size])
        until(lambda: any("no room for two versions" in warning for warning in alice.status()["warnings"]))
        interrupt(alice)
        alice.wait()
        assert os.listdir(folder) == ["last.pt"]
    finally:
        shutil.rmtree(folder)
