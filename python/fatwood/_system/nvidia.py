"""The libraries of NVIDIA's wheels. Nothing here imports torch."""

from collections.abc import Iterable
from pathlib import Path

from fatwood._system.platforms import CUDA_FOLDERS, CUDA_LIBRARIES


def file_name(library: str, major_version: int | str) -> str:
    return CUDA_LIBRARIES[library].format(major_version)


def library(name: str, major_version: int | str, folders: Iterable[str | Path]) -> str | None:
    """Its path in the first folder of packages that has it."""
    patterns = [f"{place}/{file_name(name, major_version)}" for place in CUDA_FOLDERS]
    paths = (path for folder in folders for pattern in patterns for path in Path(folder).glob(pattern))
    return next(map(str, paths), None)
