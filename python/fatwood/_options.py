"""The options of a compilation. A pickled module names this file, so it must not move."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

MODES = (None, "default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@dataclass(frozen=True)
class Options:
    fallback: bool = True
    freeze: bool = False
    verify: bool = False
    cuda_graphs: bool = True
    precision: str | None = None
    memory_budget: float = 1.0
    tunes: bool = False  # The mode sets it.
    repeats: bool = False  # Whether the function is the step of a loop.
    is_training_step: bool = False  # Whether it uses `.grad`, or runs a backward pass.
    keeps_journal: bool = False  # Whether a run that fails is to undo its writes to inputs.


INTERNAL = ("tunes", "repeats", "is_training_step", "keeps_journal")


def read_options(mode: str | None, given: Mapping[str, Any] | None) -> Options:
    if mode not in MODES:
        raise ValueError(f"unknown mode {mode!r}; the modes are {', '.join(filter(None, MODES))}")
    names = [option.name for option in fields(Options) if option.name not in INTERNAL]
    for name, value in (given or {}).items():
        if name not in names:
            raise ValueError(f"Fatwood has no option {name!r}; its options are {', '.join(names)}")
        if name == "precision":
            if value not in (None, "fp8", "int8"):
                raise ValueError(f"the option 'precision' must be None, 'fp8' or 'int8', not {value!r}")
        elif name == "memory_budget":
            if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
                raise ValueError(f"the option 'memory_budget' must be a number from 0 to 1, not {value!r}")
        elif not isinstance(value, bool):
            raise TypeError(f"the option {name!r} must be True or False, not {value!r}")
    of_mode = {"tunes": "autotune" in (mode or ""), "cuda_graphs": mode != "max-autotune-no-cudagraphs"}
    options = Options(**{**of_mode, **(given or {})})
    if options.verify and options.precision:
        raise ValueError(
            "the option 'verify' cannot be used with a 'precision' that is meant to differ from eager"
        )
    return options
