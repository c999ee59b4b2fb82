"""A compiler for PyTorch models: `torch.compile(model, backend="fatwood")`."""

import sys

from fatwood import _core, _stats
from fatwood._core import UnavailableError, UnsupportedError
from fatwood._stats import Stats, stats

__all__ = ["Stats", "UnavailableError", "UnsupportedError", "reset", "stats"]


def reset() -> None:
    """Forget compiled code and zero the totals. This also empties `torch.compile`'s own caches."""
    if "fatwood.backend" in sys.modules:
        sys.modules["torch"].compiler.reset()
    _core.free_workspaces()
    _stats.clear()
