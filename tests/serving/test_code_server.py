import shutil
import subprocess

import pytest

from tests.client.conftest import laptop, newcomer, shared_world, world  # noqa: F401
from tests.client.test_sessions import check_secret, notebook, visit

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]


def test_the_url_opens_vs_code(laptop, world):  # noqa: F811
    micromamba, place = shutil.which("micromamba") or pytest.skip("needs micromamba"), world.root / "code-server"
    subprocess.run([micromamba, "create", "-yq", "-c", "conda-forge", "--copy", "-p", place, "code-server"], check=True)
    assert "code-server is not on PATH" in laptop("notebook", "--kind", "vscode", status=2).stderr
    with notebook(laptop, "--kind", "vscode", "--setup", f"PATH={place}/bin:$PATH", "--folder", "~/project") as session:
        assert visit(world, "vscode", session["url"]).strip() == "train.py"
        check_secret(world, laptop, session["url"])
        without = laptop.shell("curl", "-s", "-w", " %{redirect_url}", session["url"][:-1] + "x").stdout
        assert "/login" in without
