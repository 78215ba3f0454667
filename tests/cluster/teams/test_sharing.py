"""A project's members share data, code, images and models."""

import json

from tests.cluster.teams.support import PROFILE
from tests.serving.support import TENSORS, add_linear, body_of, new_key, serve, with_triton
from tests.support import until


def test_nothing_private_is_shared_by_the_way(team):
    alice = team.alice
    for name in ("notes/a.txt", "notes/.zattrs", "notes/.env", "notes/.git/config"):
        alice.write(name, "x")
    assert ".env, .git" in alice("data", "add", "notes", "--project", "vision").stderr
    assert [file["path"] for file in team.bob.json("data", "show", "vision:notes")["first_files"]] == [
        ".zattrs",
        "a.txt",
    ]
    alice.run("train.py", "--lr", "0.123456", name="bird")
    alice.wait("bird")
    until(lambda: alice.json("models", "list"))
    first = alice.json("catalogue", "add", "bird", "--project", "vision", "--price-in", 1, "--price-out", 2)
    assert "0.123456" not in team.bob("models", "show", "vision:bird", "--json").stdout
    add_linear(alice, name="bird")
    again = alice.json("catalogue", "add", "bird", "--project", "vision", "--price-in", 3)
    assert (again["reference"], again["price"]) == (first["reference"], {"input": 3, "output": 2, "requests": 0})
    alice("catalogue", "rm", "vision:bird")


def test_a_loader_goes_to_the_members_with_the_shared_code_that_it_needs(team):
    alice, bob = team.alice, team.bob
    alice.write("shared/layers.py", "SIZE = 4")
    alice.write("net.py", "import layers\ndef load(path): ...")
    alice("code", "add", "shared/layers.py")
    for user in (alice, bob):
        user.write("trees.joblib", "weights")
    alice("models", "add", "trees.joblib", "--loader", "net:load", *TENSORS)
    alice("models", "add", "trees.joblib")
    alice("models", "publish", "trees@2", "--project", "vision")
    record = json.loads((team.lab.root / "projects/vision/computeai/catalogue/models/trees/1.json").read_text())
    assert sorted(record["usage"]["loader_files"]) == ["layers.py", "net.py"]
    later = bob.json("models", "add", "trees.joblib", "--project", "vision")
    assert (later["ready"], later["loader"], later["carried_from"]) == (True, "net:load", "vision:trees@1")
    alice("models", "rm", "vision:trees@1", "--yes")
    assert bob.json("models", "show", "vision:trees")["ready"]
    bob("models", "rm", "vision:trees", "--yes")


def test_a_member_shares_and_a_stranger_is_refused(team):
    alice, bob, carol = team.alice, team.bob, team.carol
    alice.write("birds/train/a.txt", "wren")
    alice.write("helpers.py", "ANSWER = 42")
    alice.write("tiny.sif", "an image")
    for line in (
        "data add birds --project vision",
        "code add helpers.py",
        "code publish helpers --project vision",
        "images publish tiny.sif --project vision",
    ):
        alice.shell("sh", "-c", f"umask 077; computeai {line}")
    assert ("vision", "birds", "alice") in [(i["project"], i["name"], i["author"]) for i in bob.json("data", "list")]
    script = "import helpers, os; print(helpers.ANSWER, open(os.environ['DATASET_DIR'] + '/birds/train/a.txt').read())"
    bob.run("--project", "vision", "--data", "birds", "python3", "-c", script)
    bob.wait()
    assert "42 wren" in bob.log()
    (image,) = bob.json("images")
    assert image["reference"] == "project://vision/tiny"
    assert bob.shell("cat", image["path"]).stdout == "an image"

    bob.write("b.txt", "tit")
    bob.shell("sh", "-c", "umask 077; computeai data edit birds --add b.txt")
    alice("data", "get", "vision:birds", "out")
    assert (alice.project / "out/b.txt").read_text() == "tit"
    alice.home.chmod(0o700)
    assert "added by alice" in bob("data", "rm", "birds@1", "--yes", status=2).stderr
    assert (
        "cannot read" in alice("data", "add", "--link", alice.project / "birds", "--project", "vision", status=2).stderr
    )

    for words in (("data", "show", "vision:birds"), ("run", "--data", "vision:birds", "true")):
        assert "for the Unix group vision" in carol(*words, status=2).stderr
    assert "birds" not in carol("data", "list").stdout
    assert "Permission denied" in carol.shell("cat", image["path"], status=1).stderr


def test_a_listed_model_is_deployed_and_members_see_its_use(team):
    alice, bob, carol = team.alice, team.bob, team.carol
    with_triton(bob, PROFILE.format(root=team.lab.root))
    add_linear(alice, name="linear")
    line = "computeai catalogue add linear --description Lines --price-requests 2"
    alice.shell("sh", "-c", f"umask 077; {line} --project vision && {line} --site")
    assert [one["reference"] for one in bob.json("catalogue")] == ["vision:linear@1", "site:linear@1"]
    assert [(one["description"], one["price"]["requests"]) for one in carol.json("catalogue")] == [("Lines", 2)]
    assert "you may not add to site" in carol("catalogue", "rm", "linear", status=2).stderr
    assert "vision:linear or site:linear" in bob("serve", "linear", status=2).stderr

    now = serve(bob, "vision:linear", "--project", "vision")
    key = new_key(bob, "--holder", "alice")

    def shared_authority():
        listed = alice.json("deployments", "--project", "vision")
        return next((one["ca_certificate"] for one in listed if one["urls"] == [now["url"]]), None)

    curl = ["curl", "-fs", "--cacert", until(shared_authority), "-H", f"Authorization: Bearer {key}"]
    curl += ["-d", json.dumps(body_of())]
    until(lambda: alice.shell(*curl, f"{now['url']}/v2/models/vision/infer", status=None).returncode == 0)

    def used_by_alice():
        # The project also lists the stopped deployments of earlier tests.
        listed = alice.json("deployments", "--project", "vision")
        return [one for one in listed if one["name"] == "vision" and one["holders"].get("alice")]

    (seen,) = until(used_by_alice)
    assert (seen["owner"], seen["state"], seen["urls"]) == ("bob", "READY", [now["url"]])
    assert "Unix group vision" in carol("deployments", "--project", "vision", status=2).stderr
    alice("catalogue", "rm", "site:linear")
    assert carol.json("catalogue") == []
