import re

from tests.serving.support import add_linear, call, show, with_triton
from tests.tui.driver import opened, run_async


@run_async
async def test_deploy_keys_and_a_test_request(user):
    add_linear(with_triton(user))
    async with opened(user, size=(100, 40)) as ui:
        await ui.press("7")
        await ui.sees("net@1")
        await ui.press("d", "tab", *"vision", "enter")
        await ui.sees("vision: READY")
        await ui.press("t", "enter")
        await ui.sees("y: float32 [1, 3]")
        await ui.press("escape", "n", *"[ann]", "enter")
        await ui.sees("not shown again")
        key, url = re.search(r"cai_\w{52}", ui.text)[0], show(user)["url"]
        await ui.until(lambda: call(url, key)[0] == 200)
        await ui.press("escape")
        await ui.sees("[ann]", "p50")
        await ui.press("v", *"[ann]", "enter")
        await ui.until(lambda: call(url, key)[0] == 401)
        await ui.press("x", "y")
        await ui.sees("vision: STOPPED")
