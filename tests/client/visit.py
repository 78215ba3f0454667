"""visit.py KIND URL: opens it in Chromium, and prints the host that a cell or a terminal runs on."""

import re
import shutil
import sys

from playwright.sync_api import sync_playwright

with sync_playwright() as playwright:
    page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--no-sandbox"]).new_page()
    page.set_default_timeout(150_000)
    page.goto(sys.argv[2])
    if sys.argv[1] == "jupyter":
        page.locator(".jp-LauncherCard[data-category=Notebook]").first.click()
        page.get_by_text(re.compile(r"\| Idle")).wait_for()
        page.locator(".jp-Cell .cm-content").first.fill(
            "import os; print(os.uname().nodename, os.environ['SLURM_JOB_ID'])"
        )
        page.keyboard.press("Shift+Enter")
        print(page.locator(".jp-OutputArea-output", has_text="node").first.inner_text())
    else:
        print(page.locator(".monaco-workbench .explorer-item", has_text="train.py").first.inner_text())
