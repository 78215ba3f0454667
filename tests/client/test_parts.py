import subprocess
import sys

import pytest

from computeai_hpc.client.remote.clusters import parse_host
from computeai_hpc.client.remote.ssh import credentials, transports
from computeai_hpc.client.remote.sync import transfer
from computeai_hpc.client.remote.sync.transfer import TransferItem
from computeai_hpc.errors import ComputeAIError, InputError


@pytest.mark.parametrize(
    ("typed", "found"),
    [
        ("me@a.example.org", ("me@a.example.org", None)),
        (" ssh me@a ", ("me@a", None)),
        ("ssh://me@uni.example@a:2222/", ("me@uni.example@a", 2222)),
        ("[::1]:22", ("::1", 22)),
    ],
)
def test_hosts_as_people_type_them(typed, found):
    assert parse_host(typed) == found


@pytest.mark.parametrize("typed", ["", "-oProxyCommand=x", "a b", "a:99999", "a;b"])
def test_what_is_no_host(typed):
    with pytest.raises(InputError):
        parse_host(typed)


@pytest.mark.parametrize("path", ["../a", "/a", "link/a", "a/../../b"])
def test_no_file_is_taken_outside_its_folder(path):
    with pytest.raises(ComputeAIError):
        transfer.check_paths([TransferItem("link", "link", stamp="/"), TransferItem(path)])


def test_the_laptops_side_needs_nothing_of_linux():
    script = """
import importlib, os, pkgutil, select, signal, socket, sys
linux = {
    os: "sched_getaffinity pidfd_open memfd_create O_TMPFILE O_PATH getxattr pipe2 splice eventfd copy_file_range",
    select: "epoll", signal: "SIGRTMIN SIGPWR pidfd_send_signal", socket: "SO_PEERCRED AF_NETLINK TCP_KEEPIDLE",
}
import paramiko, selectors, textual.app, uvloop
for module, names in linux.items():
    for name in names.split():
        delattr(module, name)
sys.addaudithook(lambda event, arguments: event == "open" and str(arguments[0]).startswith("/proc") and os._exit(3))
for package in ("cli", "client.connect", "client.remote", "tui"):
    path = importlib.import_module(f"computeai_hpc.{package}").__path__
    for found in pkgutil.walk_packages(path, f"computeai_hpc.{package}."):
        print(importlib.import_module(found.name).__name__)
"""
    assert "computeai_hpc.client.remote.rpc.proxy" in subprocess.check_output([sys.executable, "-c", script], text=True)


@pytest.mark.parametrize("cipher", ["aes256-gcm@openssh.com", "chacha20-poly1305@openssh.com"])
def test_a_key_that_only_openssh_can_read_is_passed_over(tmp_path, cipher):
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "phrase", "-Z", cipher, "-f", tmp_path / "key"], check=True)
    assert credentials.load_key(tmp_path / "key", None) is None


@pytest.mark.parametrize(("agent", "needed"), [("~/.1password/agent.sock", True), ("none", False)])
def test_an_agent_that_only_ssh_config_names_needs_the_systems_ssh(agent, needed):
    assert transports.needs_system_ssh({"identityagent": [agent]}) is needed
