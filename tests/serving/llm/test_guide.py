import openai

from tests.guides import enter, lines, printed
from tests.scripts.provider import SECRET
from tests.serving.llm.conftest import ENGINE, HI, serve_scripted
from tests.serving.support import call, show
from tests.support import until


def test_the_guides_route(user, outside):
    user.configure(ENGINE)
    serve_scripted(user, name="helper")
    provider, route, serve, create, usage = lines("routing", 0)
    enter(user, provider.replace("add anthropic", f"add anthropic --url {outside.url}"), typed=SECRET)
    names = {"openai": openai, "key": enter(user, route, serve, create).strip(), "url": show(user, "router")["url"]}
    exec(printed("language-models", "python")[0], names)
    until(lambda: call(names["url"], names["key"], route="/v1/models", method="GET")[0] == 200)
    assert names["client"].chat.completions.create(model="helper", messages=HI).choices[0].message.content
    until(lambda: "bob" in enter(user, usage))
