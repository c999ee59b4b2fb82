"""What happens when a plan raises, and has changed nothing or has undone its changes.

The function may catch such an error, and eager may word it otherwise, so the call runs again as Python. If
Python meets no error there, the fault was the plan's, and the user is told.
"""

import warnings
from collections.abc import Callable
from typing import Any

from fatwood import _core
from fatwood._capture.record.emptiness import is_indexing
from fatwood._capture.record.tape import Tape, is_custom
from fatwood._capture.refusal import Miss
from fatwood._pytorch import eager


class Fault(Miss):
    """A plan has raised `error`, and has changed nothing."""

    def __init__(self, error: BaseException) -> None:
        super().__init__()
        self.error = error
        message = str(error).partition("\n")[0][:160]
        self.reason = f"has a plan that raised {type(error).__name__} ({message})"


class PlanError(_core.UnsupportedError):
    """A plan has raised where eager does not."""


class _OperatorErrors(eager.DispatchMode):
    """Notices the errors of operators, whether or not their caller catches them."""

    has_seen_one = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except Exception:
            self.has_seen_one = True
            raise


def may_raise(tape: Tape) -> bool:
    """Whether it has an operator that may raise for some values: one with an index, or a custom one."""
    return any(is_indexing(value) or is_custom(value.target) for value in tape.graph.nodes)


def rerun(python: Callable[[], Any], fault: Fault) -> tuple[Any, bool]:
    """The result of the call, and whether the plan was at fault."""
    try:
        with _OperatorErrors() as errors:  # type: ignore[no-untyped-call]
            return python(), not errors.has_seen_one
    except Exception as error:
        if eager.is_from_dynamo(
            error
        ):  # PyTorch's own `flex_attention` starts it, and it fails under a mode.
            raise fault.error from None
        raise


def report(fault: Fault, title: str, *, strict: bool) -> None:
    message = f"Fatwood's plan has failed where eager does not. {title} {fault.reason}"
    if strict:
        raise PlanError(message) from fault.error
    warnings.warn(f"{message}, and runs as Python from now on.", RuntimeWarning, stacklevel=2)
