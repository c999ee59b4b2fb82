"""The folder of compiled CUDA kernels. src/cuda/cache.c reads and writes its files."""

import os
import re
import tempfile
from pathlib import Path

ENTRY = re.compile(r"[0-9a-f]{16}\.cubin(\.\w{6})?")
REMEDY = "Set FATWOOD_CACHE_DIR to a folder that you can write to."


def directory() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("FATWOOD_CACHE_DIR") or os.path.join(home, "fatwood"))


def entries() -> list[Path]:
    """The folder may hold other files, which are the user's."""
    return [path for path in directory().glob("*.cubin*") if ENTRY.fullmatch(path.name)]


def problem() -> str | None:
    try:
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory()).close()
    except OSError as error:
        return f"the cache {directory()} cannot be written ({error.strerror}), so no CUDA kernel is kept"
    return None
