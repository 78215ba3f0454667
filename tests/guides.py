"""Takes the examples from the manual, and types them."""

import re

from tests.support import CHECKOUT


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def printed(page, language="sh"):
    return blocks(CHECKOUT / f"docs/{page}.md", language)


def lines(page, block=0):
    return printed(page)[block].splitlines()


def enter(user, *typed, **options):
    """What the last line prints."""
    return [user.shell("bash", "-c", line, **options).stdout for line in typed][-1]


def newest(user):
    return user.json("jobs")[0]["name"]
