"""What a request's tokens come to."""

from typing import NamedTuple

from computeai_hpc.serving.gateway.llm.protocol import EMBEDDINGS, Json, Tokens
from computeai_hpc.storage.deployments.routing import Protocol, Route
from computeai_hpc.storage.versions.records import Price


class _CacheShares(NamedTuple):
    """What a cached token costs where the price does not say, as a share of what any other token in costs."""

    read: float
    write: float


# The discounts of OpenAI and Zhipu differ by model. Half is at the dear end, so that a limit errs on the safe side.
_SHARES: dict[Protocol | None, _CacheShares] = {
    "anthropic": _CacheShares(0.1, 1.25),
    "openai": _CacheShares(0.5, 1.25),
    "zhipu": _CacheShares(0.5, 1),
    None: _CacheShares(1, 1),
}
_HOUR_OVER_MINUTES = 2 / 1.25  # Anthropic charges this much more for a write that is kept for an hour.
_DEARER_TIERS = ("priority", "fast", "scale")
# The first two name other models, at Anthropic and at OpenRouter.
_CHARGED_APART = ("fallbacks", "models", "web_search_options", "plugins")
_TOOLS_CHARGED_APART = ("web_search", "code_execution", "advisor")


def amount(price: Price, tokens: Tokens, protocol: Protocol | None) -> float:
    """Return what tokens cost at a price. `protocol` is the provider's, or None for an engine of our own."""
    given = price.amounts()
    read_price = given.get("cache_read", price.input * _SHARES[protocol].read)
    write_price = given.get("cache_write", price.input * _SHARES[protocol].write)
    uncached = max(0, tokens.input - tokens.cache_read - tokens.cache_write)
    writes = tokens.cache_write + tokens.cache_write_1h * (_HOUR_OVER_MINUTES - 1)
    for_input = uncached * price.input + tokens.cache_read * read_price + writes * write_price
    return (for_input + tokens.output * price.output) / 1e6 + price.requests / 1000


def find_route_price(route: Route, upstream: Price) -> Price:
    """Return what the route's callers owe when an upstream with this price answers."""
    if route.price is None:
        return upstream
    own = route.price.amounts()
    if not route.fills_price:
        return Price.from_amounts({"input": 0.0, "output": 0.0} | own)
    inherited = upstream.amounts()
    if "input" in own:
        # Cached tokens keep the upstream's discount, so that they never cost more than the route's other tokens.
        for name in inherited.keys() & {"cache_read", "cache_write"}:
            if upstream.input:
                inherited[name] *= own["input"] / upstream.input
            else:
                del inherited[name]
    return Price.from_amounts(inherited | own)


def missing_options(price: Price, path: str, is_provider: bool) -> list[str]:
    """Return the options that must be given before a limit on spend can hold for requests to this path."""
    given = price.amounts()
    if price.requests and given.keys() == {"requests"}:  # A flat price for each request is whole.
        return []
    needed = {"input": "--price-in"}
    if path != EMBEDDINGS:
        needed["output"] = "--price-out"
    missing = [option for name, option in needed.items() if name not in given]
    # A provider charges for both directions. Nobody sends a bill for our own engine, so it may charge for only one.
    if not is_provider and len(missing) < len(needed):
        return []
    return missing


def surcharges(request: Json) -> list[str]:
    """Return what the request asks of a provider that the price of its model's tokens does not cover."""
    found = [name for name in _CHARGED_APART if request.get(name) not in (None, [])]
    found += [name for name in ("service_tier", "speed") if request.get(name) in _DEARER_TIERS]
    kinds = [tool.get("type") or "" for tool in request.get("tools") or ()]
    return found + [kind for kind in kinds if kind.startswith(_TOOLS_CHARGED_APART)]
