"""The folder of CUDA kernels and kept recordings. src/base/cache.c chooses it, and looks after its files."""

import os
from pathlib import Path

from fatwood import _core
from fatwood._system.drafts import draft_in

REMEDY = "Set FATWOOD_CACHE_DIR to a folder that you can write to."


def directory() -> Path:
    if (found := _core.cache_directory(os.fsencode(os.path.expanduser("~")))) is None:
        raise OSError(f"the path of the cache is too long. {REMEDY}")
    return Path(os.fsdecode(found))


def entries() -> list[Path]:
    """The folder may hold other files, which are the user's."""
    return [path for path in directory().glob("*") if _core.is_cache_entry(os.fsencode(path.name))]


def read(key: str) -> bytes | None:
    """What was written under this key, if it is still there, whole, and nobody else could have written it."""
    return _core.read_cached(os.fsencode(directory()), key)


def write(key: str, contents: bytes) -> None:
    """Whatever goes wrong with the disk only makes a later miss."""
    _core.write_cached(os.fsencode(directory()), key, contents)


def problem() -> str | None:
    try:
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        with draft_in(directory()):
            return None
    except OSError as error:
        return f"the cache {directory()} cannot be written ({error.strerror}), so no CUDA kernel is kept"
