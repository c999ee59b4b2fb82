"""Where functions, cells and classes hold their parts, found by looking for the parts of a sample.

Guards read hundreds of them at every call. Python's own getters are slow, and those of a function also call
every audit hook, of which `filelock` installs one.
"""

import ctypes
import types
from typing import Any, NamedTuple

from fatwood._capture.watch.kinds import Absent

WORD_BYTES = ctypes.sizeof(ctypes.c_void_p)


class Word(NamedTuple):
    offset: int
    if_null: Any  # What a null pointer stands for.


def _find(sample: Any, names: str, if_null: Any) -> dict[tuple[type, str], Word]:
    words = list((ctypes.c_void_p * (type(sample).__basicsize__ // WORD_BYTES)).from_address(id(sample)))
    return {
        (type(sample), name): Word(words.index(address) * WORD_BYTES, if_null)
        for name in names.split()
        if words.count(address := id(getattr(sample, name))) == 1
    }


def _sample_function(first: int = 0, *, second: int = 0) -> None:
    """Each of its parts is an object of its own."""


class _Samples:
    class Class:
        """Its name is not its qualified name."""


WORDS = (
    _find(_sample_function, "__code__ __defaults__ __kwdefaults__", None)
    | _find(types.CellType(object()), "cell_contents", Absent)
    | _find(_Samples.Class, "__name__", None)
)
