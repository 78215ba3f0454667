def test_a_laptop_gets_the_clusters_report(laptop):
    assert "Outputs: " in laptop("run", "--name", "job", "--wait", "true").stderr
    assert laptop.json("report", "job") == laptop.far.json("report", "job")
