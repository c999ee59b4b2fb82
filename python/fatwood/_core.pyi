"""The compiler and the runtime. `_bridge/encoding.py` says how sizes, tensors and arguments are described."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NewType, TypeAlias, overload

from fatwood._bridge.encoding import Meta, Size, Tagged

Session = NewType("Session", object)
Replays = NewType("Replays", object)
Guards = NewType("Guards", object)

# A program's number; how many steps, kernels, cache hits and quantized products it has; whether it uses a
# GPU; the id of each step of the host; why a kernel is a slower one than was planned; the log.
Facts: TypeAlias = tuple[int, int, int, int, int, bool, list[int], str | None, str]
Step: TypeAlias = Callable[[list[Any], tuple[int, ...]], list[Any]]

MAX_RANK: int
FEWEST_STEPS_IN_A_GRAPH: int

class UnsupportedError(RuntimeError): ...
class UnavailableError(RuntimeError): ...
class VerificationError(RuntimeError): ...

def connect(host: ModuleType, library: str, sample: object, its_implementation: int, /) -> None: ...
def operators() -> str: ...
def free_workspaces() -> None: ...
def session(allow_fallback: bool, allow_tf32: bool, default_float: int, /) -> Session: ...
def symbol(session: Session, lower: int, hint: int, /) -> Tagged: ...
def arithmetic(session: Session, operator: str, left: Size, right: Size, /) -> Tagged: ...
def input(session: Session, value: Meta | Size, is_tangent: bool, is_volatile: bool, /) -> int: ...
def kept(session: Session, meta: Meta, is_output: bool, number: int, /) -> int:
    """A further input: a dense input or forward output, as the backward half will find it."""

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
    is_guard: bool,
    is_hosts: bool,
    generator: tuple[int, int] | None,
    /,
) -> tuple[int, list[int], int, str | None]:
    """Its route, the tensor of each result, an argument to leave out or 0, and why it falls back."""

def compile(
    session: Session,
    outputs: list[Any],
    forward_outputs: int,
    disabled: str,
    verify: bool,
    log: bool,
    fp8: bool,
    tunes: bool,
    freezes: bool,
    /,
) -> tuple[Facts, bytes, int]:
    """The forward half, which input each saved tensor is, and how many sizes it saves.

    The inputs' numbers are C ints, and -1 stands for none. With -1 outputs there is no backward half.
    """

def compile_backward(session: Session, present_tangents: bytes, wanted: bytes, /) -> Facts: ...
def backward_reads(session: Session, present_tangents: bytes, wanted: bytes, /) -> bytes: ...
def freeze(session: Session, is_weight: bytes, /) -> tuple[Facts, Facts, bytes]:
    """The program that runs once, the rest, and for each input whether the first reads it."""

def overlaps_hold(inputs: tuple[Any, ...], rules: bytes, /) -> bool:
    """A rule is six int64s: an input's position, the bytes of an element, and the fields of `fw_sharing`."""

def checksums(address: int, length: int, /) -> bytes: ...
def checksums_hold(joined: bytes, call: int, least_bytes: int, /) -> bool:
    """Reads at least so much of each stretch of memory, and another part for each number of a call."""

# A role is its kind, its name and its offset. A condition is its margin and its text. A blob is its
# address and its length.
def export(
    session: Session,
    path: bytes,
    outputs: list[Any],
    names: list[str],
    roles: list[list[Any]],
    conditions: list[list[Any]],
    blobs: list[list[int]],
    /,
) -> None: ...

PortFacts: TypeAlias = tuple[bytes, str, tuple[int, ...], str, bool]

def load_model(
    path: bytes, device: str, threads: int, nvrtc: str | None, cublaslt: str | None, /
) -> tuple[object, list[PortFacts], list[PortFacts], bytes]: ...
def new_instance(model: object, /) -> object: ...
def run_instance(
    instance: object, inputs: list[tuple[int, tuple[int, ...], int]], /
) -> list[tuple[tuple[int, ...], bytearray]]: ...
def run(
    session: Session,
    program: int,
    steps: list[Step],
    inputs: list[Any],
    settings: int = 0,
    replays: Replays | None = None,
    observe: Callable[[int, bytes], None] = ...,
    /,
) -> tuple[list[Any], bool]:
    """The outputs, and whether a CUDA graph was launched. Empties the list of inputs.

    `observe` gets each step's number and the symbols before it runs, and then the number past the last.
    """

def describe(session: Session, program: int, symbols: bytes, /) -> str: ...
def instruction_set() -> str | None: ...
def multiply_rate() -> float:
    """The most operations a second in float32 that this thread can do."""

def replays(session: Session, program: int, capturable_steps: bytes, fewest_steps: int, /) -> Replays:
    """The CUDA graphs that runs of a program will make."""

def check_faults(session: Session, program: int, device: int, stream: int, /) -> None:
    """Raises for any fault that an earlier run has left on the stream."""

def twist(state: Any, bits: Any, /) -> bool:
    """Fills a vector of int64 from the state of a CPU generator, which it advances. False if it cannot."""

def pause_watching(pauses: bool, /) -> None:
    """Stops this thread's handlers of native calls, and from Python 3.11 on its profiler. Pauses nest."""

def profiler_function(profiler: object, /) -> int:
    """The address of the C function that goes with what `sys.getprofile` gives, or 0."""

def restore_profiler(function: int, profiler: object, /) -> None: ...
def intercept(native: object, /) -> bool:
    """Has its calls go to each thread's handlers first, if it is of a kind that allows that. These nest."""

def stop_intercepting(native: object, /) -> None: ...
def set_handlers(handlers: dict[int, Any] | None, /) -> dict[int, Any] | None:
    """This thread's, by the identity of what they handle. Returns the earlier ones.

    A handler takes the callable, a tuple and a dict. It returns None, or those three for another call to
    make.
    """

def guards(root: tuple[Any, ...], register_count: int, absent: object, /) -> Guards:
    """Borrows every object of the description."""

@overload
def match(guards: Guards, call: object, /) -> list[Any] | None:
    """The registers, if every check passes."""

@overload
def match(guards: Guards, call: object, explains: bool, /) -> list[Any] | int:
    """Or else the position of the check that failed, counting parents before their children."""
