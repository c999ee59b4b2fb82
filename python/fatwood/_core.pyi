"""The compiler and the runtime. `_encoding.py` says how sizes, tensors and arguments are described."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NewType, TypeAlias

from fatwood._encoding import Meta, Size, Tagged

Session = NewType("Session", object)
Facts: TypeAlias = tuple[int, int, list[int]]  # Kernels, cache hits, and the id of each step of the host.
Step: TypeAlias = Callable[[list[Any], tuple[int, ...]], list[Any]]

MAX_RANK: int

class UnsupportedError(RuntimeError): ...
class UnavailableError(RuntimeError): ...

def connect(host: ModuleType, thread_library: str, /) -> None: ...
def operators() -> str: ...
def free_workspaces() -> None: ...
def session(allow_fallback: bool, allow_tf32: bool, default_float: int, /) -> Session: ...
def symbol(session: Session, lower: int, hint: int, /) -> Tagged: ...
def arithmetic(session: Session, operator: str, left: Size, right: Size, /) -> Tagged: ...
def input(session: Session, value: Meta | Size, is_tangent: bool, is_volatile: bool, /) -> int: ...
def view(session: Session, base: int, meta: Meta, may_escape: bool, /) -> int | None:
    """None if it may reach beyond the memory of its base."""

def call(
    session: Session,
    name: str,
    source: str,
    step: int,
    args: list[Any],
    results: list[Any],
    has_effects: bool,
    is_backward: bool,
    is_plumbing: bool,
    /,
) -> tuple[int, list[int]]:
    """The route that the call takes, and the tensor of each result."""

def compile(
    session: Session, outputs: list[Any], forward_outputs: int, disabled: str, verify: bool, log: bool, /
) -> tuple[Facts, Facts | None, int, int, str]:
    """Both halves, how many tensors and sizes are saved, and the log. With -1 there is no backward half."""

def run(session: Session, is_backward: bool, steps: list[Step], inputs: list[Any], /) -> list[Any]:
    """Empties the list of inputs."""
