"""A compiler for PyTorch models: `fatwood.compile(model)`, or `torch.compile(model, backend="fatwood")`."""

import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar, overload

from fatwood import _core, _options
from fatwood._core import UnavailableError, UnsupportedError, VerificationError
from fatwood._diagnostics.stats import Stats, clear_totals, stats
from fatwood._export.load import Model, load
from fatwood._inspect.report import Report
from fatwood._integrations import accelerate, diffusers, transformers
from fatwood._system.supported import require_torch

__all__ = [
    "Model",
    "Report",
    "Stats",
    "UnavailableError",
    "UnsupportedError",
    "VerificationError",
    "compile",
    "explain",
    "export",
    "export_generator",
    "load",
    "reset",
    "stats",
]

_Target = TypeVar("_Target", bound=Callable[..., Any])

accelerate.register()


@overload
def compile(target: _Target, /, strict: bool = False, **options: Any) -> _Target: ...
@overload
def compile(*, strict: bool = False, **options: Any) -> Callable[[_Target], _Target]: ...
def compile(target: Any = None, /, strict: bool = False, **options: Any) -> Any:
    """Compile a function, a module, a bound method or a pipeline. This also works as a decorator.

    A call runs as Python while its tensor operations are recorded, and later calls like it replay them,
    compiled. What cannot be replayed runs as Python with its modules compiled, or raises if `strict`.
    """
    chosen = _options.read_options(options.pop("mode", None), options)
    require_torch()
    from fatwood._capture.wrappers import wrap
    from fatwood._integrations import compressed_tensors

    transformers.register()
    diffusers.register()

    def decorate(target: Any) -> Any:
        compressed_tensors.prepare(target)
        return wrap(target, options=chosen, strict=strict)

    return decorate if target is None else decorate(target)


def explain(function_or_module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Call it four times, and report on its graphs, kernels, fallbacks, breaks and recompiles.

    It may be compiled already, by either front end. Compiled code is forgotten first, so that all is seen.
    """
    require_torch()
    from fatwood._inspect.explain import explain_call

    _forget_compiled_code()
    return explain_call(function_or_module, args, kwargs)


def export(
    model_or_exported_program: Any,
    args: tuple[Any, ...] | None,
    path: str | os.PathLike[str],
    kwargs: dict[str, Any] | None = None,
    dynamic_shapes: Any = None,
    *,
    precision: str | None = None,
) -> None:
    """Write a module or an `ExportedProgram` to one file, for `load`, `fatwood-run` and the C library.

    `precision` may be "int8", as for `compile`. The other arguments are those of `torch.export.export`.
    If it fails, an earlier file is left as it was.
    """
    require_torch()
    from fatwood._export.write import options_for, write_model
    from fatwood._integrations import compressed_tensors

    options = options_for(precision)
    compressed_tensors.prepare(model_or_exported_program)
    write_model(model_or_exported_program, args, path, kwargs, dynamic_shapes, options)


def export_generator(
    model: Any,
    path: str | os.PathLike[str],
    *,
    max_length: int,
    precision: str | None = None,
    **settings: Any,
) -> None:
    """Write a causal language model of transformers to one file, with its cache and its choice of tokens.

    `max_length` is the most tokens of a prompt and its continuation together. The settings are those of
    `model.generate`, and override its generation config. `load(path).generate` and C run the file.
    `precision` is as for `export`.
    """
    require_torch()
    from fatwood._export.write import options_for
    from fatwood._integrations import compressed_tensors
    from fatwood._integrations.transformers.exporting import write_generator

    options = options_for(precision)
    compressed_tensors.prepare(model)
    write_generator(model, path, max_length, settings, options)


def reset() -> None:
    """Forget compiled code and zero the totals. This also empties `torch.compile`'s own caches."""
    _forget_compiled_code()
    _core.free_workspaces()
    clear_totals()


def _forget_compiled_code() -> None:
    if "fatwood.backend" in sys.modules:
        sys.modules["torch"].compiler.reset()
    if cache := sys.modules.get("fatwood._capture.cache"):
        cache.forget_all()
