from tests.models import linear_onnx
from tests.tui.driver import opened, run_async


@run_async
async def test_datasets_from_adding_to_removing(user):
    user.write("pets/labels.csv", "id,kind\n1,[bold]cat\n")
    user.write("more.txt", "more")
    async with opened(user, size=(100, 40)) as ui:
        await ui.press("5")
        await ui.sees("No datasets yet")
        await ui.press("a", *"pet", "enter")
        await ui.sees("there is no", "Try:")  # and the form is back as it was typed
        await ui.press("end", "s", "enter")
        await ui.sees("pets@1: 1 file", "[bold]cat")
        await ui.press("e", *"more.txt", "enter")
        await ui.sees("pets@2: 2 files")
        await ui.press("c")
        await ui.sees("added  more.txt")
        await ui.press("escape", "o", *"out", "enter")
        await ui.until((user.project / "out/more.txt").exists)
        await ui.press("D", "y")
        await ui.sees("pets@1: 1 file")


@run_async
async def test_code_and_models(user):
    user.write("net.onnx", linear_onnx().SerializeToString())
    user.run("--wait", "train.py", name="trained")
    async with opened(user) as ui:
        await ui.press("6", "a", *"train.py", "enter")
        await ui.sees("train@1: 1 file")
        await ui.press("7")
        await ui.sees("from trained", "it lacks its inputs")
        await ui.press("a", *"net.onnx", "enter")
        await ui.until(lambda: "Added net@1" in "".join(ui.notices))
        await ui.until(lambda: len(ui.app.screen.query_one("Table").rows) == 2)
        await ui.press("home")
        await ui.sees("x:float32:-1,4")
        await ui.press("n", *"prod", "enter")
        await ui.sees("1 @prod")
