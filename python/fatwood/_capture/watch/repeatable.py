"""The effects that a plan can repeat: seeding, a draw from Python's `random`, and `next` of a `count`.

This file only knows them when it sees them. record/effects.py makes steps of them.
"""

import itertools
import random
import re
import types
from typing import Any

import torch

# The methods of `random.Random` that take numbers, and give a number or nothing,
OF_NUMBERS = frozenset(
    """
    betavariate expovariate gammavariate gauss lognormvariate normalvariate randint randrange seed uniform
    """.split()
)
# and those that take a sequence first.
OF_SEQUENCES = frozenset(["choice", "choices", "sample", "shuffle"])

# Numbers stay on the tape as float64. These bounds keep an int exact there for as long as any process runs.
LARGEST_INT, LARGEST_STRIDE = 1 << 40, 1 << 10


def is_function(function: types.FunctionType) -> bool:
    """Of those written in Python. A recording in another thread may have replaced its code."""
    home, name = function.__globals__.get("__name__"), function.__name__
    if home == "random":
        return vars(random.Random).get(name) is function and (name in OF_NUMBERS or name in OF_SEQUENCES)
    return (home, name) == ("torch.random", "manual_seed")


def is_method(native: Any, owner: Any) -> bool:
    """Of the native ones."""
    return (type(owner), native.__name__) in ((torch.Generator, "manual_seed"), (random.Random, "random"))


def is_small(counter: "itertools.count[Any]") -> bool:
    """Whether its next value and its stride are small ints. Only its text tells them."""
    found = re.fullmatch(r"count\((-?\d+)(?:, (-?\d+))?\)", repr(counter))
    value, stride = map(int, found.groups("1")) if found else (LARGEST_INT, 0)
    return abs(value) < LARGEST_INT and abs(stride) <= LARGEST_STRIDE
