"""What this thread is inside: a recording, a function whose modules are compiled, or a checkpoint."""

import contextlib
import functools
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

import torch

from fatwood._capture import offloading
from fatwood._capture.updates import Updates
from fatwood._capture.watch import libraries
from fatwood._capture.watch.monitor import call_for_the_user
from fatwood._pytorch import eager

if TYPE_CHECKING:
    from fatwood._capture.recording import Recording

# A class or a Python module, the name of a function, and what takes its place.
StandIn = tuple[Any, str, Any]

HOOKED_FORWARD = "_old_forward"  # Where a module keeps its own while it has a hook of Accelerate's.


class Group(Protocol):
    updates: Updates

    def call_module(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def call_entry(self, method: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any: ...


class OwnLoop(Protocol):
    def has_step_drawn(self) -> bool: ...


class LibraryLoop(Protocol):
    """A loop of some library, for which Fatwood has one of its own."""

    def is_started_by(self, function: Any) -> bool: ...
    def stand_ins(self) -> list[StandIn]: ...


loops: dict[str, LibraryLoop] = {}
helpers: dict[str, Callable[[], list[StandIn]]] = {}  # For a library with no such loop.
# For a library, the cells that hold the methods which it treats as it does `forward`.
entries: dict[str, Callable[[], list[types.CellType]]] = {}
pipelines: dict[str, str] = {}  # For a Python module, the name of the base class of a library's pipelines.
plain_module_call = getattr(torch.nn.Module, eager.MODULE_CALL)


class _Thread(threading.local):
    group: Group | None = None  # It compiles the modules that are called.
    is_inlining = False  # Whether compiled functions are to run as the Python that they are.
    loop: OwnLoop | None = None  # The one whose step it is in.
    optimizer_steps = 0  # How many it has taken while modules were being compiled,
    compiled_calls = 0  # and how many calls have then gone to a cache.
    recording: "Recording | None" = None
    checkpoint: Any = None  # The one that was open when inlining began.
    choices: Iterator[Any] | None = None  # While a checkpoint recomputes, how each call ran the first time.

    @property
    def may_compile(self) -> bool:
        """A recording that has been given up need not hold back the rest of its call."""
        is_given_up = self.recording is not None and self.recording.leaves_modules_to_compile
        return not self.is_inlining or (is_given_up and not eager.saved_tensor_hooks(True))


thread = _Thread()
_patching = threading.Lock()
_patchers: list[None] = []
_replaced: dict[tuple[Any, str], Any] = {}
_filled: dict[int, tuple[types.CellType, Any]] = {}  # The cells that hold stand-ins, and what they held.


@contextlib.contextmanager
def changed(**values: Any) -> Iterator[None]:
    before = {name: getattr(thread, name) for name in values}
    vars(thread).update(values)
    try:
        yield
    finally:
        vars(thread).update(before)


def inlining(recording: "Recording | None") -> contextlib.AbstractContextManager[None]:
    return changed(is_inlining=True, recording=recording, checkpoint=eager.open_checkpoint())


def _call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    is_hooked = "forward" in vars(module)
    if is_hooked and thread.recording and offloading.moves_weights(module):
        thread.recording.meet_offloaded(module)
    if thread.group and thread.may_compile:
        return thread.group.call_module(module, args, kwargs)
    if is_hooked and thread.is_inlining and (stand_in := offloading.stand_in_for(module)):
        return stand_in(module, *args, **kwargs)
    return plain_module_call(module, *args, **kwargs)


def _through_group(way: Callable[[Group], Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """`way` finds the group's method, which takes the original and its arguments."""

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if thread.group and thread.may_compile:
            return way(thread.group)(original, *args, **kwargs)
        return call_for_the_user(original, args, kwargs)

    return stand_in


def _fill_cells() -> None:
    """Programs and schedulers hold on to some wrappers themselves, so what is inside them is replaced."""
    ways = {
        "updates.step": eager.step_cells(),
        "updates.clip": eager.clipping_cells(),
        "call_entry": [cell for find in entries.values() for cell in find()],
    }
    for way, cells in ways.items():
        for cell in cells:
            if id(cell) not in _filled:
                libraries.unguarded_cells[id(cell)] = _filled[id(cell)] = cell, cell.cell_contents
                cell.cell_contents = _through_group(operator.attrgetter(way), cell.cell_contents)


def _after_step(_optimizer: torch.optim.Optimizer) -> None:
    thread.optimizer_steps += 1


def starts_a_loop(function: Any) -> bool:
    return any(loop.is_started_by(function) for loop in loops.values())


def is_a_pipeline(target: Any) -> bool:
    return any(
        isinstance(target, getattr(sys.modules.get(home), name, ())) for home, name in pipelines.items()
    )


def has_moving_hook(module: torch.nn.Module) -> bool:
    """Whether its `forward` is Accelerate's, which brings the weights to a device and calls the module's."""
    forward = vars(module).get("forward")
    return (
        type(forward) is functools.partial
        and getattr(forward.func, "__module__", None) == "accelerate.hooks"
        and [vars(given) is vars(module) for given in forward.args] == [True]
    )


def group_for_a_loop() -> Any:
    """None if the library's own loop is to run. A recording would unroll the loop, and so is given up."""
    if thread.group and thread.recording:
        thread.recording.give_up("runs a decoding loop, which is compiled by itself")
    return thread.group if thread.may_compile else None


@contextlib.contextmanager
def compiling_modules(group: Group) -> Iterator[None]:
    """PyTorch and other libraries are as they were whenever no thread is in here."""
    stand_ins = [stand_in for loop in loops.values() for stand_in in loop.stand_ins()]
    stand_ins += [stand_in for find in helpers.values() for stand_in in find()]
    stand_ins.append((torch.nn.Module, eager.MODULE_CALL, _call_module))
    stand_ins.append((torch.optim.Optimizer, eager.AFTER_STEP, _after_step))
    with _patching:
        for owner, name, stand_in in stand_ins:
            if (owner, name) not in _replaced:
                libraries.unguarded_members.add((id(owner), name))
                _replaced[owner, name] = vars(owner)[name]
                setattr(owner, name, stand_in)
        _fill_cells()
        _patchers.append(None)
    try:
        with changed(group=group):
            yield
    finally:
        with _patching:
            _patchers.pop()
            while _replaced and not _patchers:
                (owner, name), original = _replaced.popitem()
                setattr(owner, name, original)
            while _filled and not _patchers:
                _, (cell, original) = _filled.popitem()
                cell.cell_contents = original


class _Recomputation:
    """A checkpoint needs the same tensors saved when it recomputes, so each call must run as before."""

    def __init__(self, recompute: Callable[..., Any]) -> None:
        self.choices: list[Any] = []
        self._recompute = recompute
        self._group = None if thread.is_inlining else thread.group

    def __call__(self, *args: Any) -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(changed(choices=iter(self.choices), group=None))
            if self._group:
                stack.enter_context(compiling_modules(self._group))
            return self._recompute(*args)


def choices_of(checkpoint: Any) -> list[Any]:
    if not isinstance(checkpoint.recompute_fn, _Recomputation):
        checkpoint.recompute_fn = _Recomputation(checkpoint.recompute_fn)
    choices: list[Any] = checkpoint.recompute_fn.choices
    return choices
