from computeai_hpc.spec.toml import read_job_file
from tests.tui.driver import opened, run_async


@run_async
async def test_the_form_edits_roles(user):
    async def choose(*keys):
        ui.app.screen.query_one("#roles").focus()
        await ui.press("enter", *keys, "enter")
        await ui.sees("A role")

    async with opened(user, size=(120, 40)) as ui:
        await ui.press("3")
        await ui.sees("Give a script")
        await choose("down")
        await ui.press(*"w", "tab", *"true", "tab", "tab", "0", "enter")
        await ui.sees("roles[0].ranks: it must be from 1")
        await ui.press("tab", "tab", "tab", "backspace", "2", "enter")
        await ui.sees("w (2)", "✓ 2 ranks")
        await choose("down")
        await ui.press("tab", "tab", "tab", "backspace", "3", "enter")
        await ui.sees("✓ 3 ranks")
        await ui.press("ctrl+t", "ctrl+r")
        await ui.sees("completed")
    assert [(role.name, role.ranks) for role in read_job_file(user.project / "job.toml").roles] == [("w", 3)]
