"""Helpers of transformers that would keep a model from being replayed, though it has no use for them.

A tokenizer's `BatchEncoding` also holds the tokenizer's native objects. A memoized method keeps its tensor
arguments in a cache, unless it is told that it is being compiled. Unless a cache is told that too, it marks
its tensors for Dynamo, which is a change that no rehearsal can hide from other threads.
"""

import sys
import types

from fatwood._capture import scope
from fatwood._capture.watch import libraries

MEMOIZER, QUESTION = "transformers.pytorch_utils", "is_torchdynamo_compiling"


def install() -> None:
    libraries.known_branches["transformers.tokenization_utils_base", "__getitem__"] = _reads_of_lookup
    libraries.known_branches[MEMOIZER, "wrapper"] = _reads_of_memoized


def stand_ins() -> list[scope.StandIn]:
    modules = map(sys.modules.get, (MEMOIZER, "transformers.cache_utils"))
    return [(module, QUESTION, is_compiling) for module in modules if hasattr(module, QUESTION)]


def is_compiling() -> bool:
    return scope.thread.is_inlining or bool(getattr(sys.modules["transformers.utils"], QUESTION)())


def _reads_of_lookup(frame: types.FrameType) -> list[str] | None:
    """Only an index that is no string leads to the native objects."""
    return ["data"] if type(frame.f_locals.get("item")) is str else None


def _reads_of_memoized(frame: types.FrameType) -> list[str] | None:
    """It calls what it wraps, and leaves its cache alone."""
    is_told = frame.f_globals.get(QUESTION) is is_compiling and QUESTION in frame.f_code.co_names
    return ["__wrapped__"] if is_told else None
