"""The effects that a plan can repeat: seeding, a draw from Python's `random`, and `next` of a `count`.

This file only knows them when it sees them. record/effects.py makes steps of them.
"""

import itertools
import random
import re
import types
from collections import Counter
from typing import Any

import torch

from fatwood._capture.refusal import Refuse
from fatwood._capture.watch.nodes import Node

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


def _state_of(counter: "itertools.count[Any]") -> tuple[int, int] | None:
    """Its next value and its stride, unless they are not small ints. Only its text tells them."""
    found = re.fullmatch(r"count\((-?\d+)(?:, (-?\d+))?\)", repr(counter))
    value, stride = map(int, found.groups("1")) if found else (LARGEST_INT, 0)
    return (value, stride) if abs(value) < LARGEST_INT and abs(stride) <= LARGEST_STRIDE else None


class Counters:
    """The counts that a call can reach. A loop over one is unseen, but shows in its state afterwards."""

    def __init__(self, refuse: Refuse) -> None:
        self._refuse = refuse
        self._first: dict[int, tuple[Node, int, int]] = {}  # By identity, with the value and the stride.
        self._taken: Counter[int] = Counter()

    def add(self, node: Node) -> None:
        if (state := _state_of(node.value)) and state[1]:
            self._first[id(node.value)] = node, *state
        else:
            self._refuse(f"uses {node.path}, whose state cannot be seen (a count)")

    def take(self, iterator: Any) -> bool:
        """Returns whether it is one of them."""
        self._taken[id(iterator)] += 1
        return id(iterator) in self._first

    def check(self) -> None:
        for key, (node, value, stride) in self._first.items():
            if _state_of(node.value) != (value + self._taken[key] * stride, stride):
                self._refuse(
                    f"advances {node.path} without `next`, or another thread does", is_transient=True
                )
