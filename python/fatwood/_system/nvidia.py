"""The libraries of NVIDIA's wheels. Nothing here imports torch."""

from collections.abc import Iterable
from pathlib import Path


def library(stem: str, major_version: int | str, folders: Iterable[str | Path]) -> str | None:
    """Its path in the first folder of packages that has it."""
    pattern = f"nvidia/*/lib/{stem}.so.{major_version}"
    return next((str(path) for folder in folders for path in Path(folder).glob(pattern)), None)
