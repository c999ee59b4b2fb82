"""The versions of PyTorch that Fatwood works with."""

import re

from fatwood._core import UnavailableError

OLDEST = (2, 4)


def require_torch() -> None:
    import torch

    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < OLDEST:
        oldest = ".".join(map(str, OLDEST))
        raise UnavailableError(
            f"Fatwood supports PyTorch {oldest} and later, and this is {torch.__version__}."
        )
