"""The teams.toml and the profile that the tests of teams share."""

import json

TEAMS = """\
[tenants.acme]
description = "The Acme Institute"
quota = { gpus = 12 }

[projects.vision]
tenant = "acme"
group = "vision"
members = ["alice", "bob"]
quota = { gpus = ["6", "a100:2"], cpus = 48, mem = "200G", jobs = 20, gpu-hours = 500 }

[projects.speech]
tenant = "acme"
group = "speech"
members = ["carol"]
quota = {}

[pools.sight]
nodes = "n[1-2]"
accounts = ["vision"]
whole-nodes = true

[pools.crowd]
nodes = "n3"
oversubscribe = 2

[pools.burst]
kind = "qos"
accounts = ["speech"]
quota = { gpus = 1 }
"""
PROFILE = """\
project_folder = "{root}/projects/{{project}}"
site_catalogue = "{root}/catalogue"
currency = "EUR"
prices = {{ cpu = 0.5, gpu = 10, "gpu:a100" = 20, shard = 2 }}
[flavors]
pair = {{ cpus = 6, mem = "8G", gpus = "v100:2", gpu-memory = "32G" }}
fast = {{ cpus = 2, mem = "2G", gpus = "a100:1" }}
sliver = {{ cpus = 1, mem = "1G", share = "shard:2" }}
"""


def configured(user):
    user.configure(PROFILE.format(root=user.lab.root))
    return user


def apply(root, text=TEAMS, *options, **more):
    root.write("teams.toml", text)
    return json.loads(root("admin", "apply", "teams.toml", "--json", *options, **more).stdout)


def check_a_second_run_changes_nothing(root, text=TEAMS, *options):
    assert apply(root, text, *options)["steps"] == []


def quota_of(user, project, resource, kind="at once"):
    (found,) = (one for one in user.json("projects") if one["name"] == project)
    return next(q for q in found["quota"] if (q["account"], q["resource"], q["kind"]) == (project, resource, kind))
