"""Which notices and servers a member trusts."""

import asyncio
import getpass
import os
import time

import pytest
from msgspec.structs import replace

from computeai_hpc.client import Client
from computeai_hpc.client.connect.target import find_target
from computeai_hpc.common import files
from computeai_hpc.errors import InputError
from computeai_hpc.serving.gateway.balancer import Balancer
from computeai_hpc.serving.gateway.http import tls
from computeai_hpc.serving.gateway.http.errors import HttpError
from computeai_hpc.storage.deployments.records import Notice, Server


@pytest.fixture
def client(user):
    user.configure(f'project_folder = "{user.home}/{{project}}"')
    return Client(user.environ)


def leave_notice(user, folder="one", attempt=1, port=1, certificate="PEM", **changes):
    server = Server(replica=0, attempt=attempt, state="ready", host="127.0.0.1", port=port, certificate=certificate)
    server.time = time.time()
    counts = {"requests": 0, "errors": 0, "holders": {}}
    notice = Notice(name="net", owner=getpass.getuser(), model="m@1", state="ready", url="", time=server.time, **counts)
    path = user.home / f"birds/computeai/deployments/{folder}/0-{attempt}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    files.replace(path, replace(notice, **{"id": folder, "server": server} | changes))
    return path


def test_only_the_owners_notices_of_that_very_deployment_count(user, client):
    good = leave_notice(user)
    leave_notice(user, attempt=2, owner="nobody")
    leave_notice(user, attempt=3, id="two")
    leave_notice(user, attempt=4).write_text("{")
    os.mkfifo(good.with_name("0-5.json"))
    leave_notice(user, attempt=6, certificate=None, time=0)
    target = find_target(client, "birds:net", "key")
    assert [server.attempt for server in target.find_servers().servers] == [1]

    files.delete_tree(good.parent)
    leave_notice(user, "two")
    with pytest.raises(InputError, match="has been removed"):
        target.find_servers()
    with pytest.raises(InputError, match='no deployment "birds:net@nobody"'):
        find_target(client, "birds:net@nobody", "key")
    with pytest.raises(InputError, match="letters that no key has"):
        find_target(client, "birds:net", "key\r\nHost: x")


def test_a_server_with_another_certificate_gets_no_key(user, client, tmp_path):
    _, expected = tls.load_context(*tls.self_signed("node", tmp_path))
    context, actual = tls.load_context(*tls.self_signed("node", tmp_path))
    received = []

    async def answer(reader, writer):
        received.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async def call(certificate):
        async with await asyncio.start_server(answer, "127.0.0.1", 0, ssl=context) as server:
            leave_notice(user, port=server.sockets[0].getsockname()[1], certificate=certificate)
            balancer = Balancer(find_target(client, "birds:net", "key").find_servers, client.locate, retry_seconds=0)
            try:
                return (await balancer.send(b"GET", b"/", b"%b: %b\r\n" % balancer.owner_header)).status
            finally:
                await balancer.close()

    with pytest.raises(HttpError, match="can be reached"):
        asyncio.run(call(expected))
    assert not received
    assert asyncio.run(call(actual)) == 200 and b"Bearer key" in received[0]
