"""The libraries that read their own source, or list their own files, and what those need."""

import functools
import re
from collections.abc import Iterable
from importlib import metadata

# A library, and those that it imports without requiring them if they are installed.
SOURCE_READERS = {
    "accelerate": (),
    "bitsandbytes": (),
    "diffusers": ("accelerate", "peft", "transformers"),
    "fatwood": ("torch",),
    "peft": ("bitsandbytes",),
    "timm": ("torchvision",),
    "torch": (),
    "torch_geometric": (),
    "torchvision": (),
    "transformers": ("accelerate", "bitsandbytes", "torchvision"),
}

# PyTorch requires it for Inductor alone, and it is hundreds of megabytes.
UNNEEDED = "triton"


@functools.cache
def _installed(name: str) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name=name)), None)


def with_requirements(names: Iterable[str]) -> list[metadata.Distribution]:
    """Those of them that are installed."""
    found: dict[str, metadata.Distribution] = {}
    pending, seen = [(name, "") for name in names], set()
    while pending:
        name, extras = wanted = pending.pop()
        if wanted in seen or name == UNNEEDED or not (distribution := _installed(name)):
            continue
        seen.add(wanted)
        found[distribution.name] = distribution
        pending += [(companion, "") for companion in SOURCE_READERS.get(name, ())]
        for requirement in distribution.requires or ():
            parts = re.match(r"([\w.-]+)\s*(?:\[(.*?)\])?", requirement)
            extra = re.search(r"""extra\s*==\s*["'](.*?)["']""", requirement)
            if parts and (not extra or extra[1] in re.split(r"[\s,]+", extras)):
                pending.append((parts[1], parts[2] or ""))
    return list(found.values())


def files_of(distribution: metadata.Distribution) -> list[metadata.PackagePath]:
    """Without its scripts and its cached bytecode."""
    return [file for file in distribution.files or () if file.parts[0] != ".." and file.suffix != ".pyc"]
