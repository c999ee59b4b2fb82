"""What the backend does with a graph that it cannot run compiled. Each reason follows the word "it"."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch.fx import GraphModule

from fatwood import _core
from fatwood._bridge.tracer import source_of
from fatwood._diagnostics import uncompiled
from fatwood._options import Options
from fatwood._pytorch import dynamo

_warner = uncompiled.Warner("Fatwood runs this graph through ATen, uncompiled.")


class Fallback:
    """It runs Dynamo's graph itself, in eager, so nothing of AOTAutograd's takes part."""

    def __init__(self, module: GraphModule, options: Options, title: str) -> None:
        self._module, self._is_allowed, self._title = module, options.fallback, title
        self._line = source_of(next(node for node in module.graph.nodes if node.op != "placeholder"))

    def _note(self, reason: str) -> None:
        """Counts one call that runs uncompiled, or raises if that is not allowed."""
        message = uncompiled.describe(self._title, reason, self._line)
        if not self._is_allowed:
            raise _core.UnsupportedError(f"A graph would fall back to ATen. {message}")
        _warner.warn(reason, message)
        uncompiled.count(self._title, reason, self._line)

    def run(self, reason: str, *inputs: Any) -> Any:
        self._note(reason)
        return self._module.forward(*inputs)

    def always(self, reason: str) -> Callable[..., Any]:
        return lambda *inputs: self.run(reason, *inputs)

    def skip_frame(self, reason: str) -> NoReturn:
        """For a graph that is not the user's program. Dynamo then runs the Python, and tells of no call."""
        self._note(reason)
        dynamo.skip_frame(reason)
