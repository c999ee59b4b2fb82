"""What is inside a function that `functools.lru_cache` has wrapped. Only the collector is shown it."""

import gc
import itertools
from typing import Any


def cache_of(wrapper: Any) -> dict[Any, Any]:
    """The collector visits any entries in the order of their use, then this dict, and last the attributes."""
    return next(
        held
        for held in reversed(gc.get_referents(wrapper))
        if type(held) is dict and held is not vars(wrapper)
    )


def results_in_cache(wrapper: Any) -> list[Any]:
    """A cache with a limit keeps them in links, each of which shows the collector its key and its result."""
    cache = cache_of(wrapper)
    if wrapper.cache_parameters()["maxsize"] is None:
        return list(cache.values())
    keys, held = set(map(id, cache)), gc.get_referents(wrapper)
    return [result for key, result in itertools.pairwise(held) if id(key) in keys]


def parts_of_key(key: Any) -> list[Any]:
    return [part for item in key for part in parts_of_key(item)] if isinstance(key, tuple) else [key]
