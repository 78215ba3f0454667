"""Drive the app by Textual's Pilot, over a user's real jobs."""

import asyncio
import functools
import time
from contextlib import asynccontextmanager

from computeai_hpc.tui.app import ComputeAI


def run_async(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        return asyncio.run(test(*args, **kwargs))

    return run


class Window:
    def __init__(self, pilot):
        self.app, self.pilot, self.press = pilot.app, pilot, pilot.press

    @property
    def text(self):
        return "\n".join(strip.text.rstrip() for strip in self.app.screen._compositor.render_strips())

    @property
    def notices(self):
        return [notice.message for notice in self.app._notifications]

    async def type(self, text):
        await self.press(*text)

    async def until(self, condition, timeout=90):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, self.text
            await self.pilot.pause(0.05)

    async def sees(self, *texts):
        await self.until(lambda: all(text in self.text for text in texts))

    async def sees_no(self, text):
        await self.until(lambda: text not in self.text)


@asynccontextmanager
async def window(environ, folder, size=(80, 24), **options):
    async with ComputeAI(environ, str(folder)).run_test(size=size, **options) as pilot:
        yield Window(pilot)


def opened(user, **options):
    return window(user.environ | {"XDG_RUNTIME_DIR": str(user.scratch)}, user.project, **options)
