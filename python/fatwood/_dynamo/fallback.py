"""What the backend does with a graph that it cannot run compiled. Each reason follows the word "it"."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch.fx import GraphModule

from fatwood import _core, _pytorch, _uncompiled
from fatwood._options import Options
from fatwood._pytorch import aot, dynamo
from fatwood._stats import totals
from fatwood._tracer import source_of

_warner = _uncompiled.Warner("Fatwood runs this graph through ATen, uncompiled.")


class Fallback:
    """For one of Dynamo's graphs, and the graphs of ATen calls that are made from it."""

    def __init__(self, module: GraphModule, options: Options, title: str) -> None:
        self._is_allowed, self._title = options.fallback, title
        self._line = source_of(next(node for node in module.graph.nodes if node.op != "placeholder"))

    def note(self, reason: str) -> None:
        """Counts one call that runs uncompiled, or raises if that is not allowed."""
        message = _uncompiled.describe(self._title, reason, self._line)
        if not self._is_allowed:
            raise _core.UnsupportedError(f"A graph would fall back to ATen. {message}")
        _warner.warn(reason, message)
        _uncompiled.count(self._title, reason, self._line)

    def always(self, module: GraphModule, reason: str) -> Callable[..., Any]:
        def run(*inputs: Any) -> Any:
            self.note(reason)
            return module.forward(*inputs)

        return run

    def skip_frame(self, reason: str) -> NoReturn:
        """For a graph that is not the user's program. Dynamo then runs the Python, and tells of no call."""
        self.note(reason)
        dynamo.skip_frame(reason)

    def after_failure(self, module: GraphModule, error: Exception) -> str:
        """For a graph of ATen calls that the compiler has refused. Gives the reason."""
        if not self._is_allowed:
            raise error
        for node in module.graph.nodes:
            if node.op == "call_function" and (called := _pytorch.describe_operator(node.target)).parameters:
                totals.fallbacks[called.name] += 1
        return f"cannot be compiled ({error})"

    def boxed(self, module: GraphModule, reason: str) -> aot.Boxed:
        run = self.always(module, reason)
        return aot.boxed(lambda inputs: run(*inputs))
