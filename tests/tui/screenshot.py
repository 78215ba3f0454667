"""`make screenshot`: docs/tui.png, from real training on the test cluster. Needs root and chromium."""

import re
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.cluster.fixtures import log_in
from tests.cluster.lab import Lab
from tests.support import CHECKOUT, until

SHOOT = """
import driver, os
@driver.run_async
async def main():
    async with driver.window(dict(os.environ), ".", size=(100, 21)) as ui:
        async def shoot(name, keys, *ready):
            await ui.press(*keys.split())
            await ui.sees(*ready)
            await ui.pilot.pause(2)
            open(f"{name}.svg", "w").write(ui.app.export_screenshot())
        await ui.sees("5 jobs")
        await shoot(1, "down down enter", "3 lr=")
        await shoot(3, "c", "━ d")
        await shoot(2, "1 down down down down down enter tab", "interrupted")
        await shoot(4, "escape up up up up up e", "✓ 4 tasks")
main()
"""


def train(user):
    lab = user.lab
    user.write("ddp.py", (CHECKOUT / "examples/ddp.py").read_bytes())
    user.configure(f'[defaults]\npython = "{lab.python}"\nenv = {{OMP_NUM_THREADS = "1"}}')
    user.run("--wait", "--gpus", 1, "ddp.py", "--resume", name="typo", status=1)
    user.run(
        "--nodes",
        2,
        "--gpus-per-node",
        "a100:1",
        "--time",
        "2h",
        "ddp.py",
        "--epochs",
        60,
        "--samples",
        2048,
        name="spirals",
    )
    user.until_logged("epoch 12 ", name="spirals")
    lab.preempt("n1")
    user.wait("spirals")
    sweep = ["--sweep", "lr=3e-4,1e-3,3e-3,1e-2", "--gpus-per-node", "a100:1", "--time", "1h"]
    sweep += ["--partition", "spot", "--account", "vision", "--max-parallel", 4]
    user.run(*sweep, "ddp.py", "--epochs", 60, "--samples", 1024, name="lr")
    user.wait("lr")
    user.run("--nodes", 2, "--gpus-per-node", "v100:1", "--time", "12h", "ddp.py", "--epochs", 9999, name="long-run")
    user.until_logged("epoch 30 ", name="long-run")
    user.run("--nodes", 2, "--gpus-per-node", "v100:4", "ddp.py", name="wider")
    until(lambda: user.status("wider")["reason"])


if __name__ == "__main__":
    with Lab(accounting=False) as lab:
        user = log_in(lab)
        train(user)
        user.write("driver.py", Path(__file__).with_name("driver.py").read_bytes())
        user.shell(
            f"{lab.tool}/bin/python",
            "-c",
            SHOOT,
            env={"XDG_RUNTIME_DIR": str(user.scratch)},
        )
        shots = [
            re.sub(r"@font-face \{.*?\}", "", (user.project / f"{n}.svg").read_text(), flags=re.S) for n in (1, 2, 3, 4)
        ]
    cells = "".join(shots).replace("Fira Code", "DejaVu Sans Mono")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            viewport={"width": 1900, "height": 600}
        )
        page.set_content(f'<body style="margin:0"><div style="display:grid;grid:auto/1fr 1fr;gap:8px">{cells}</div>')
        page.locator("div").screenshot(path=CHECKOUT / "docs/tui.png", omit_background=True)
