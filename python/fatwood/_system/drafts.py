"""Temporary files in folders that the user names.

`tempfile` will not do. On Windows it takes a folder that may not be written for a clash of names, and tries
two billion others. And a file from one of its folders stays private after it has been moved out.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """A new, empty file, which is removed afterwards unless it has been renamed."""
    path = folder / f".fatwood-{os.urandom(8).hex()}"
    path.touch(exist_ok=False)
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)
