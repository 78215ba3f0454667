"""Reports of usage, against Slurm's own accounting."""

import csv
import time

import pytest

from tests.cluster.teams.support import configured
from tests.support import until


def test_usage_agrees_with_slurm_to_the_second(team):
    carol, lab = team.carol, team.lab
    since = time.strftime("%Y-%m-%dT%H:%M:%S")
    script = """
        import os, time
        if os.environ["COMPUTEAI_ATTEMPT"] == "1":
            began = time.time()
            while time.time() < began + 600:
                path = os.environ["CHECKPOINT_DIR"] + "/epoch_1.bin"
                if time.time() > began + 4 and not os.path.exists(path):
                    open(path, "w").write("weights")
                print("for", int(time.time() - began), flush=True)
                time.sleep(0.5)
    """
    carol.write("slow.py", script)
    slurm_id = carol.run("--flavor", "fast", "slow.py")["slurm_ids"][0]
    carol.until_logged("for 7")
    carol("requeue", "job")
    carol.wait()

    def runs():
        rows = lab.admin("sacct", "-aDXnP", "-j", slurm_id, "-o", "State,ElapsedRaw").splitlines()
        return rows[-1].startswith("COMPLETED") and [int(row.split("|")[1]) for row in rows]

    first, second = until(runs)
    (line,) = (one for one in carol.json("usage", "--by", "job", "--since", since) if one["job"] == slurm_id)
    assert (line["name"], line["jobs"], line["attempts"]) == ("job", 1, 2)
    assert line["gpu_hours"] * 3600 == pytest.approx(first + second)
    assert line["cpu_hours"] * 3600 == pytest.approx(2 * (first + second))
    assert line["cost"] == pytest.approx(21 * (first + second) / 3600)
    assert 2 <= line["lost_gpu_hours"] * 3600 <= first - 4
    (as_seen,) = (
        one for one in team.root.json("usage", "--all", "--by", "job", "--since", since) if one["job"] == slurm_id
    )
    assert as_seen["lost_gpu_hours"] * 3600 == pytest.approx(first)
    assert "speech" not in team.alice("usage").stdout
    assert "█" in carol("usage", "--plot", "--by", "month").stdout


def test_a_month_of_100_000_jobs_takes_one_query(team):
    lab, start = team.lab, int(time.mktime((2024, 1, 10, 0, 0, 0, 0, 0, -1)))
    slurm_id = team.carol.run("--gpus", "a100:1", "-c", "2", "true", name="model")["slurm_ids"][0]
    team.carol.wait("model")
    until(lambda: "COMPLETED" in lab.admin("sacct", "-aXn", "-j", slurm_id, "-o", "State"))

    def sql(text):
        return lab.admin("mariadb", "--no-defaults", "-NB", "-S", f"{lab.root}/db.sock", "slurm_acct_db", "-e", text)

    (table,) = sql("show tables like '%job_table'").split()
    changed = {"id_job": "1000000 + seq", "job_name": "'=cmd()'", "job_db_inx": "1000000 + seq"}
    changed["account"] = "'speech'"
    changed |= dict.fromkeys(("time_submit", "time_eligible", "time_start"), f"{start} + 20 * seq")
    changed["time_end"] = f"{start} + 20 * seq + 36"
    columns = [line.split()[0] for line in sql(f"show columns from {table}").splitlines()]
    values = ", ".join(changed.get(name, f"`{name}`") for name in columns)
    sql(f"insert into {table} select {values} from {table}, seq_1_to_100000 where id_job = {slurm_id}")

    def queries():
        lines = [line for line in lab.admin("sacctmgr", "show", "stats").splitlines() if "DBD_GET_JOBS_COND" in line]
        return int(lines[0].split("count:")[1].split()[0])

    before = queries()
    months = team.carol.json("usage", "--by", "month", "--since", "2024-01", "--until", "2024-02")
    assert queries() == before + 1
    assert [line["month"] for line in months] == ["2024-01", "2024-02"]
    assert sum(line["gpu_hours"] for line in months) == pytest.approx(1000)
    table = team.carol("usage", "--csv", "--by", "job", "--since", "2024-01-10", "--until", "2024-01-10T00:01").stdout
    assert [row["name"] for row in csv.DictReader(table.splitlines())] == ["'=cmd()"] * 2


def test_usage_prices_a_job_as_its_quote_did_where_slurm_records_no_type(own_cluster):
    user = configured(own_cluster(extra="AccountingStorageTRES=gres/gpu"))
    quote = user.run("--gpus", "a100:1", "--cpus-per-task", 2, "sleep", "2")["plan"]["cost"]["hourly"]
    user.shell("sbatch", "--wait", "-J", "plain", "-N2", "-w", "n[2-3]", "--gres=gpu:1", "--wrap", "sleep 2")
    user.wait()

    def hourly():
        lines = [line for line in user.json("usage", "--by", "job") if line["cpu_hours"]]
        return len(lines) == 2 and {line["name"]: 2 * line["cost"] / line["cpu_hours"] for line in lines}

    assert "a100" not in user.lab.admin("sacct", "--allusers", "--parsable2", "--format=AllocTRES")
    assert quote == 21
    assert until(hourly) == pytest.approx({"job": 21, "plain": 31})
