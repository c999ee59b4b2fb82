"""Functions that make a tensor of Python numbers, written so that symbolic ones stay symbols."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fatwood._pytorch.values import SYMBOLIC, flatten

MAKERS = (torch.tensor, torch.as_tensor, torch.linspace)
MOST_NUMBERS = 64  # Each is an operator of the plan.


class SymbolicMakers(TorchFunctionMode):
    """The C++ of each asks a symbol for its value, which makes it a constant."""

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        numbers = flatten(list(args))
        has_symbols = any(isinstance(x, SYMBOLIC) for x in numbers)
        if func in MAKERS and has_symbols and kwargs.keys() <= {"dtype", "device"}:
            dtype, device = kwargs.get("dtype"), kwargs.get("device")
            are_ints = all(type(x) in (int, torch.SymInt) for x in numbers)
            if func is not torch.linspace:
                # A narrower type may be too small for a value, which is an error.
                is_wide = dtype in (None, torch.int64, torch.float32, torch.float64)
                if len(args) == 1 and are_ints and is_wide and len(numbers) <= MOST_NUMBERS and numbers:
                    return _stacked(args[0], device).to(dtype or torch.int64)
            elif _suits_linspace(args, dtype := dtype or torch.get_default_dtype()):
                return _linspace(*args, dtype=dtype, device=device)
        return func(*args, **kwargs)


def _stacked(data: Any, device: Any) -> torch.Tensor:
    if isinstance(data, list | tuple):
        return torch.stack([_stacked(item, device) for item in data])
    return torch.full((), data, dtype=torch.int64, device=device)


def _suits_linspace(args: Any, dtype: torch.dtype) -> bool:
    are_real = all(type(x) in (int, float, torch.SymInt, torch.SymFloat) for x in args)
    return len(args) == 3 and are_real and dtype in (torch.float32, torch.float64) and bool(args[2] > 1)


def _linspace(start: Any, end: Any, steps: Any, **options: Any) -> torch.Tensor:
    """As in ATen, the second half is counted back from the end, so that both ends are exact."""
    first, last, intervals = (torch.full((), number, **options) for number in (start, end, steps - 1))
    step, places = (last - first) / intervals, torch.arange(steps, device=options["device"])
    return torch.where(places < steps // 2, first + step * places, last - step * (steps - 1 - places))
