def test_a_rerun_sends_todays_project(laptop):
    code = "import sys; print({!r}, open(sys.argv[2]).read())"
    laptop.write("show.py", code.format("first"))
    laptop.write("small.txt", "small")
    laptop.run("--wait", "show.py", "--weights", "small.txt")
    laptop.write("show.py", code.format("later"))
    laptop.write("outputs/large.txt", "large")  # An earlier output is sent only if an argument names it.
    changes = ["--weights", "outputs/large.txt", "--more", laptop.project / "small.txt"]
    assert "--more small.txt" in laptop("rerun", "job", "--wait", "--", *changes, cwd=laptop.home).stderr
    assert laptop.log(name="job-2") == "later large\n"
    laptop("rerun", "job", "--wait", "--same-code")
    assert laptop.log(name="job-3") == "first small\n"
