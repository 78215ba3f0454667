"""What the gateway relies on when it passes a request to a server through aiohttp."""

import asyncio
import gzip
import socket
import struct

import pytest

from computeai_hpc.serving.gateway.http import client, connections

CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


class ScriptedServer:
    """Reads one request's headers from a pair of sockets, and sends the bytes that it was given."""

    def __init__(self, answer, hangs_up=True):
        self.answer = answer
        self.hangs_up = hangs_up
        self.heads = []
        self.tasks = []

    async def dial(self):
        near, far = socket.socketpair()
        self.tasks.append(asyncio.create_task(self.serve(far)))
        transport, _ = await asyncio.get_running_loop().create_connection(connections.Holding, sock=near)
        return transport

    async def serve(self, own_socket):
        reader, writer = await asyncio.open_connection(sock=own_socket)
        self.heads.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(self.answer)
        if not self.hangs_up:
            await reader.read()
        writer.close()

    def fetch(self, method=b"GET", target=b"/", headers=()):
        async def run():
            async with client.request(self.dial, method, target, headers) as response:
                body = b""
                while piece := await response.read():
                    body += piece
            return response, body

        return asyncio.run(run())


@pytest.mark.parametrize("target", [b"/a/../b//c%2fd?x=%7e&x=a+b", b"//other/path", b"/empty?", b"/{x}|"])
def test_the_target_and_the_headers_arrive_as_they_were_given(target):
    server = ScriptedServer(b"HTTP/1.1 204 No Content\r\n\r\n")
    server.fetch(b"POST", target, [(b"host", b"example"), (b"x-holder", "Zoë".encode())])
    first_line, *headers = server.heads[0].strip().split(b"\r\n")
    assert first_line == b"POST %b HTTP/1.1" % target
    assert {line.lower() for line in headers} == {b"host: example", "x-holder: zoë".encode(), b"content-length: 0"}


def test_a_response_is_not_unpacked_followed_or_merged():
    packed = gzip.compress(b"text")
    head = b"HTTP/1.1 302 Found\r\nLocation: /x\r\nSet-Cookie: a=1\r\nSet-Cookie: b=%b\r\n" % (b"2" * 20_000)
    response, body = ScriptedServer(head + b"Content-Encoding: gzip\r\n\r\n" + packed).fetch()
    assert (response.status, body, response.header(b"location")) == (302, packed, b"/x")
    assert [name for name, _ in response.headers].count(b"Set-Cookie") == 2


def test_a_request_is_sent_only_once():
    server = ScriptedServer(b"")
    with pytest.raises(ConnectionError) as caught:
        server.fetch(b"PUT")
    assert len(server.heads) == 1
    assert not isinstance(caught.value, connections.UnsentError)


def test_a_request_without_a_connection_is_known_to_be_unsent():
    async def refuse():
        raise ConnectionRefusedError

    server = ScriptedServer(b"")
    server.dial = refuse
    with pytest.raises(connections.UnsentError):
        server.fetch()


@pytest.mark.parametrize("answer", [CHUNKED + b"2\r\nhi\r\n", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhi", b"?!"])
def test_a_response_that_breaks_off_is_an_error(answer):
    with pytest.raises(ConnectionError):
        ScriptedServer(answer).fetch()


def test_a_reader_that_keeps_up_gets_what_came_before_a_break():
    server = ScriptedServer(CHUNKED + b"2\r\nhi\r\n")

    async def read():
        async with client.request(server.dial, b"GET", b"/") as response:
            assert await response.read() == b"hi"
            with pytest.raises(ConnectionError):
                await response.read()

    asyncio.run(read())


def test_leaving_a_stream_closes_its_connection():
    server = ScriptedServer(CHUNKED + b"2\r\nhi\r\n", hangs_up=False)

    async def leave():
        async with client.request(server.dial, b"GET", b"/") as response:
            assert await response.read() == b"hi"
        await asyncio.wait_for(server.tasks[0], 10)

    asyncio.run(leave())


@pytest.mark.parametrize(
    ("start", "ending"),
    [
        (b"HTTP/1.0 200 OK\r\n\r\nhi", "reset"),
        (CHUNKED + b"2\r\nhi\r\n", "close"),
        (CHUNKED + b"2\r\nhi\r\n", "bad chunk"),
    ],
)
def test_a_slow_reader_gets_what_came_before_a_break_and_then_an_error(start, ending):
    async def run():
        listener = socket.create_server(("127.0.0.1", 0))
        near = socket.create_connection(listener.getsockname())
        far, _ = listener.accept()
        listener.close()
        loop = asyncio.get_running_loop()
        transport, _ = await loop.create_connection(connections.Holding, sock=near)

        async def dial():
            return transport

        def answer():
            far.recv(4096)
            far.sendall(start)

        answered = loop.run_in_executor(None, answer)
        async with asyncio.timeout(10), client.request(dial, b"GET", b"/") as response:
            await answered
            if ending == "reset":
                far.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            if ending == "bad chunk":
                far.sendall(b"ZZ\r\nxx\r\n")
            far.close()
            while near.fileno() != -1:  # The transport closes its socket once it has reported the loss.
                await asyncio.sleep(0)
            assert await response.read() == b"hi"
            with pytest.raises(ConnectionError):
                await response.read()

    asyncio.run(run())
