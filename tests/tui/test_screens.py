import os
import tomllib

import pytest

from computeai_hpc.tui.pages import PAGES
from computeai_hpc.tui.widgets import log_text
from tests.support import resumed_at
from tests.tui.driver import opened, run_async


def log_of(user, name="job"):
    return user.folder("job", name) / "tasks/0/attempts/1/rank-0.log"


@run_async
async def test_from_the_first_run_to_a_job_and_a_job_file(user):
    async with opened(user) as ui:
        await ui.sees("Welcome")
        await ui.press("n")
        await ui.sees("Give a script")
        await ui.press("ctrl+o")
        await ui.sees("train.py")
        await ui.press("down", "enter")
        await ui.sees("✓ 1 rank")
        await ui.press("down", "down", *"job", *["tab"] * 5, *"soon")
        await ui.sees('✗ --time "soon"')
        await ui.press("ctrl+r")
        await ui.press(*["backspace"] * 4, *"9m", "down", *"lr=1,2")
        await ui.sees("✓ 2 tasks", "computeai run --name job --time 9m")
        assert user.json("jobs") == []
        await ui.press("ctrl+t")
        await ui.until(lambda: any("Saved" in notice for notice in ui.notices))
        await ui.press("ctrl+t")
        await ui.sees("Replace")
        await ui.press("n", "ctrl+r")
        await ui.sees("✓ completed", "2/2")
    saved = tomllib.loads((user.project / "job.toml").read_text())
    assert saved == {"format": 1, "command": ["train.py"], "name": "job", "time": "9m", "sweep": ["lr=1,2"]}
    assert user.run("--wait", "job.toml", name="again")["counts"] == {"COMPLETED": 2}


@run_async
async def test_the_form_starts_from_an_earlier_job(user):
    user.run("--wait", "--gpus-per-node", "a100:2", "--retries", 1, "--env", "A=b c", "train.py", "--lr", 2)
    async with opened(user, size=(200, 30)) as ui:
        await ui.sees("completed")
        await ui.press("e")
        await ui.sees(
            "computeai run --name job-2 --gpus-per-node a100:2 --env 'A=b c' --retries 1 train.py --lr 2", "✓"
        )


@run_async
async def test_requeue_cancel_resume_and_remove_ask_first_and_give_notice(user):
    user.run("train.py", "--at", 2, "--attempts", 2)
    user.until_logged("waiting")
    async with opened(user) as ui:
        await ui.sees("▶ running")
        await ui.press("x")
        await ui.sees("Cancel job?")
        await ui.press("enter", "R")  # Enter is No
        await ui.sees("Requeue job?")
        await ui.press("y")
        await ui.until(lambda: "job was requeued" in ui.notices)
        await ui.press("x", "y")
        await ui.until(lambda: "job: CANCELLED" in ui.notices)
        await ui.sees("- cancelled")
        await ui.press("r", "y")
        await ui.sees("✓ completed")
        assert resumed_at(user.status())[-1] == 1
        await ui.press("D")
        await ui.sees("Remove job?", "cannot be undone")
        await ui.press("y")
        await ui.sees("Welcome")
    assert user.json("jobs") == []


@run_async
async def test_filter_sort_mark_and_compare(user):
    for name, rate in (("high", 3), ("low", 1), ("middle", 2)):
        user.run("--wait", "train.py", "--lr", rate, name=name)
    user.run("--wait", "false", name="broken", status=1)
    async with opened(user) as ui:

        def listed():
            return [line.name for line in ui.app.screen.table.rows]

        await ui.sees("4 jobs")
        assert listed() == ["broken", "middle", "low", "high"]
        await ui.press("s", "s", "s")
        assert listed() == ["low", "middle", "high", "broken"]
        await ui.press("/", *"fail")
        await ui.until(lambda: listed() == ["broken"])
        await ui.press("escape", "home", "space", "down", "space", "c")
        await ui.sees("loss by epoch, lowest first", "1 ━ a low", "2 ━ b high")
        assert "middle" not in ui.text
        await ui.press("m")
        await ui.sees("acc by epoch, highest first")
        await ui.press("enter")
        await ui.sees("Checkpoints", "done")


@run_async
async def test_logs_by_rank_and_attempt_follow_and_search(user):
    user.write(
        "job.sh", "echo rank $RANK try $COMPUTEAI_ATTEMPT; [ $COMPUTEAI_ATTEMPT$RANK = 11 ] && exit 1; sleep 999"
    )
    user.run("--ntasks", 2, "--retries", 1, "job.sh")
    user.until_logged("try 2", attempt=2, rank=1)
    log = log_of(user).parent.with_name("2") / "rank-0.log"
    async with opened(user) as ui:
        await ui.sees("running")
        await ui.press("enter")
        await ui.sees("rank 0 try 2")
        await ui.press("]", "a")
        await ui.sees("rank 1 try 1", "attempt 1 of 2")
        await ui.press("[", "a")
        with log.open("a") as file:
            file.writelines(f"line {number}{' Needle' * (number in (7, 300_000))}\n" for number in range(400_000))
        await ui.sees("line 399999", "following")
        await ui.press("/", *"needle", "enter")
        await ui.sees("line 300000 Needle", "paused")
        await ui.press("n")
        await ui.sees("line 7 Needle")
        await ui.press("n")
        await ui.sees("no earlier match")
        await ui.press("f")
        await ui.sees("line 399999")
        # Scrolling past the top of what is loaded brings the part before it.
        first = ui.app.screen.log_view.lines[1]
        ui.app.screen.log_view.scroll_to(y=0, animate=False)
        await ui.until(lambda: first in ui.app.screen.log_view.lines[1000:])
        await ui.sees(first.decode())


@run_async
async def test_a_huge_hostile_log_is_only_text(user):
    user.run("--wait", "--sweep", "x=[red]a\x1b[2J", "true")
    with log_of(user).open("wb") as log:
        log.seek(5 * 2**30)
        log.write(
            os.urandom(5000) + b"\n" + b"x" * 2**19 + b"\n[bold]kept[/] \x1b]0;title\x07\x1b[2J\x1b[31mred\x1b[0m\n"
        )
    async with opened(user) as ui:
        await ui.sees("1/1")
        await ui.press("enter")
        await ui.sees("0 x=[red]")
        await ui.press("down", "enter")
        await ui.sees("[bold]kept[/] red", "5.0 GB", r"x=[red]a\x1b[2J")
        assert ui.text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        (b" 10%|#  |\r 90%|###|\r", " 90%|###|"),
        (b"\x1b[1m2/9\x1b[0m\x08\x08\r\x1b[1m9/9\x1b[0m", "9/9"),
        (b"\x1b]8;;http://example.org\x1b\\link\x1b]8;;\x1b\\\x1b[A\x1bc\x00\xff", "link\\x1bc\\x00\ufffd"),
        pytest.param(b"x" * 2**20, "x" * 2000 + " … 1,046,576 more bytes", id="long"),
    ],
)
def test_lines_as_a_terminal_would_leave_them(line, shown):
    assert log_text.draw(line).plain == shown


def test_colours_are_kept():
    (span,) = log_text.draw(b"a \x1b[31mred\x1b[0m b").spans
    assert (span.start, span.end, span.style.color.number) == (2, 5, 1)


@run_async
async def test_the_index_follows_what_happened_meanwhile_and_may_be_spoilt(user):
    user.run("--wait", "sh", "-c", "[ $COMPUTEAI_ATTEMPT = 2 ]", status=1)
    user.run("--wait", "true", name="doomed")
    async with opened(user) as ui:
        await ui.sees("✗ failed", "doomed")
        await ui.until(lambda: len(ui.app.store.ended) == 2)
    user("resume", "job", "--wait")
    user("rm", "doomed", "--yes")
    for spoil in (False, True):
        for index in user.scratch.glob("computeai-*/*.db") if spoil else ():
            index.write_bytes(b"garbage" * 999)
        async with opened(user) as ui:
            await ui.sees("✓ completed", "1 job\n")
            assert "failed" not in ui.text


@run_async
async def test_keys_and_the_palette(user):
    user.run("--wait", "train.py")
    async with opened(user) as ui:
        await ui.sees("completed")
        await ui.press("?")
        await ui.sees("Keys here", "Requeue")
        await ui.press("escape")
        await ui.sees_no("Keys here")
        await ui.press("ctrl+p")
        await ui.sees("Search for commands")
        await ui.type("open job")
        await ui.sees("Open job")
        await ui.press("enter")
        await ui.sees("Checkpoints")


@run_async
async def test_bad_settings_are_shown_and_end_nothing(user):
    user.configure("scrach = 1")
    async with opened(user) as ui:
        await ui.sees('unknown key "scrach"', "! no news")
        await ui.press("3", "escape", "4", "2")
        await ui.sees("Mark jobs")


@run_async
async def test_every_page_opens_by_its_key(user):
    async with opened(user) as ui:
        for page in PAGES.values():
            await ui.sees("Welcome")
            await ui.press(page.key)
            await ui.sees(f" {page.key} {page.title} ")
            assert type(ui.app.screen).__name__ == page.class_name
            await ui.press("escape")


@run_async
async def test_a_diverged_job_and_marks_that_the_filter_hides(user):
    user.run("--wait", "printf", r"epoch 1 loss=0.5\nepoch 2 loss=1e308\nepoch 3 loss=-1e308\n", name="diverged")
    user.run("--wait", "printf", r"step 10 loss=2\nstep 20 loss=1\n", name="stepped")
    async with opened(user) as ui:
        await ui.sees("2 jobs")
        await ui.press("space", "/", *"div", "enter", "space", "c")
        await ui.sees("loss by epoch", "epoch 3", "step 20")
        await ui.press("down")
        await ui.sees("loss by step")


@run_async
async def test_a_second_job_shows_nothing_of_the_first(user):
    user.run("--wait", "echo", "other words", name="other")
    user.run("--wait", "train.py")
    async with opened(user) as ui:
        await ui.sees("2 jobs")
        await ui.press("enter", "tab", "tab")
        await ui.sees("epoch_3.pt")
        await ui.press("escape", "down", "enter")
        await ui.sees("other words")
        await ui.press("tab", "tab")
        await ui.sees("No checkpoints")


@run_async
async def test_usage_and_the_cluster_screen_without_slurm(user):
    user.run("train.py", "--at", 0)
    async with opened(user) as ui:
        await ui.sees("▶ running")
        await ui.press("enter", "shift+tab", "shift+tab")
        await ui.sees("PEAK", " MB")
        await ui.press("4")
        await ui.sees("no Slurm here", "on its file system")
