def test_a_waiting_job_is_changed_from_a_laptop(laptop):
    assert laptop.run("--dry-run", "train.py")["expected_start"]
    (slurm_id,) = laptop.run("--sbatch=--hold", "train.py")["slurm_ids"]
    assert "2h, partition spot" in laptop("update", "job", "--time", "2h", "--partition", "spot").stdout
    assert laptop.far.shell("squeue", "-h", "-o", "%i %P %l").stdout == f"{slurm_id} spot 2:00:00\n"
    assert "over the limit" in laptop("update", "job", "--time", "2d", status=2).stderr
