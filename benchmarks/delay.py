"""delay.py PORT HOST:PORT SECONDS: forwards TCP, and holds each byte for that long in each direction."""

import asyncio
import sys
import time

import uvloop


async def carry(reader, writer, delay):
    held = asyncio.Queue()

    async def deliver():
        while (item := await held.get())[1]:
            if (wait := item[0] - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            writer.write(item[1])
            await writer.drain()
        writer.close()

    delivering = asyncio.create_task(deliver())
    while data := await reader.read(2**20):
        held.put_nowait((time.monotonic() + delay, data))
    held.put_nowait((0, b""))
    await delivering


async def main(port, target, delay):
    async def serve(reader, writer):
        far = await asyncio.open_connection(*target.split(":"), limit=2**20)
        ways = (carry(reader, far[1], float(delay)), carry(far[0], writer, float(delay)))
        await asyncio.gather(*ways, return_exceptions=True)

    server = await asyncio.start_server(serve, "127.0.0.1", port, limit=2**20)
    print("listening", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
