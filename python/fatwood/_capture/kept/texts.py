"""Keeps the program's own strings, such as a prompt or a token, out of the files.

Of a string that a guard compares, only a digest is written. Any other must be a short name, or be marked as
a part of the code.
"""

import hashlib
import re
from typing import Any

SHORT_NAME = re.compile(r"\w{0,32}", re.ASCII)
PATH = re.compile(r"[\w.<> ]*(\[\d+\][\w.]*|\['\w{1,32}'\][\w.]*)*", re.ASCII)


class Public(str):
    """A name or a place in the code."""

    __slots__ = ()


def label(text: str) -> Public:
    """For a message, which may quote the key of a dict."""
    return Public(text if PATH.fullmatch(text) else "a value")


def holds_text(value: Any) -> bool:
    return any(map(holds_text, value)) if type(value) in (tuple, frozenset) else type(value) in (str, bytes)


def digest(value: Any) -> str | None:
    """None unless it is made of strings and numbers alone."""
    if type(value) in (tuple, frozenset):
        parts = [digest(item) or "" for item in value]
        if not all(parts):
            return None
        value = type(value).__name__, (parts if type(value) is tuple else sorted(parts))
    elif type(value) not in (bool, bytes, float, int, str, type(None)):
        return None
    return hashlib.blake2b(ascii(value).encode(), digest_size=16).hexdigest()
