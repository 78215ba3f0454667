"""The guide to teams, and the screens that it describes."""

from tests.cluster.teams.support import PROFILE
from tests.cluster.terminal import Terminal
from tests.guides import enter, lines, newest, printed
from tests.registry.conftest import zip_of
from tests.serving.support import add_linear, with_triton
from tests.support import until


def test_the_guide(team):
    alice = with_triton(team.alice, PROFILE.format(root=team.lab.root))
    add_linear(alice, name="resnet")
    alice.write("birds.zip", zip_of({"a.txt": b"wren"}))
    said = [enter(alice, line.replace("small", "fast")) for line in lines("teams")]
    assert "vision" in said[0] and "fast" in said[2] and "--account=vision" in said[3]
    enter(alice, *lines("teams", 1)[:3])
    assert alice.wait(newest(alice))["state"] == "COMPLETED"
    enter(alice, *lines("teams", 1)[3:])
    assert [one["reference"] for one in team.bob.json("catalogue") if one["description"] == "Birds"]
    alice("deployments", "stop", "resnet")
    alice("catalogue", "rm", "vision:resnet")
    team.root.write("teams.toml", printed("teams", "toml")[0].replace("dana", "carol").replace("gpu[01-02]", "n[1-2]"))
    assert "PartitionName=vision" in team.root("admin", "plan", "teams.toml").stdout


def test_the_screens_switch_projects_and_show_usage(team):
    team.bob.run("--gpus", "1", "sleep", "600", name="bobs-run")
    until(lambda: "bob" in team.alice("usage", "--by", "user").stdout)  # accounting lags behind the queue
    with Terminal(team.alice, size=(120, 30)) as terminal:
        terminal.sees("Keys")
        terminal.press("P")
        terminal.sees("vision", "acme", "bobs-run", "GPU hours")
        terminal.press("Enter")
        terminal.sees("vision on lab")
        terminal.press("U")
        terminal.sees("hours by project")
        terminal.press("b")
        terminal.sees("hours by user", "bob")
    assert team.alice.run("--dry-run", "true")["plan"]["allocation"]["account"] == "vision"
