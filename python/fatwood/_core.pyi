"""The compiler and the runtime, whose source is in src/python.

Constants and enumerations have their values, and their meanings, only in C. A class that is marked
`type_check_only` names the fields of a record that the extension returns.
"""

from collections.abc import Callable
from enum import IntEnum
from types import ModuleType
from typing import Any, NewType, TypeAlias, overload, type_check_only

from fatwood._bridge.encoding import Meta, Size, Tagged

Session = NewType("Session", object)
Replays = NewType("Replays", object)
Guards = NewType("Guards", object)
Step: TypeAlias = Callable[[list[Any], tuple[int, ...]], list[Any]]

CPU_DEVICE: int
OPAQUE_DTYPE: int
MAX_RANK: int
MOST_VARIANTS: int
UNBOUNDED: int
DATA_ALIGNMENT: int
FEWEST_STEPS_IN_A_GRAPH: int
RUN_WITHOUT_TF32: int
RUN_DETERMINISTIC: int
RUN_FIRST_HOST_BIT: int
DTYPE_NAMES: tuple[str, ...]  # As PyTorch has them, by number.
SHORT_DTYPE_NAMES: tuple[str, ...]  # As dumps have them.
DEVICE_NAMES: tuple[str, ...]
CUDA_LIMIT_VARIABLE: str

class Tag(IntEnum):
    SIZE = ...
    DTYPE = ...
    TENSOR = ...
    WRITTEN_TENSOR = ...
    OTHER = ...

class Route(IntEnum):
    NATIVE = ...
    HOST = ...
    LIBRARY = ...
    FALLBACK = ...

class Role(IntEnum):
    INPUT = ...
    WEIGHT = ...
    STATE = ...

class Fetch(IntEnum):
    CONSTANT = ...
    INDEX = ...
    ENTRY = ...
    ENTRY_KEY = ...
    KEY = ...
    ATTRIBUTE = ...
    DICT = ...
    CALL = ...
    MEMBER = ...
    WORD = ...
    RESULT = ...

class Test(IntEnum):
    NOTHING = ...
    IDENTITY = ...
    EQUALITY = ...
    TYPE = ...
    ALIAS = ...
    ITEM = ...
    SYMBOL = ...
    TENSOR = ...

class Extent(IntEnum):
    ANY = ...
    CONSTANT = ...
    SYMBOL = ...
    BEYOND = ...

class UnsupportedError(RuntimeError): ...
class UnavailableError(RuntimeError): ...
class VerificationError(RuntimeError): ...

def connect(host: ModuleType, library: str, sample: object, its_implementation: int, /) -> None: ...
def operators() -> str: ...
def free_workspaces() -> None: ...
def session(
    allow_fallback: bool, allow_tf32: bool, default_float: int, allow_stable_ties: bool, allow_int8: bool, /
) -> Session: ...
def symbol(session: Session, lower: int, hint: int, /) -> Tagged: ...
def arithmetic(session: Session, operator: str, left: Size, right: Size, /) -> Tagged: ...
def input(session: Session, value: Meta | Size, is_tangent: bool, is_volatile: bool, /) -> int: ...
def kept(session: Session, meta: Meta, is_output: bool, number: int, /) -> int:
    """A further input: a dense input or forward output, as the backward half will find it."""

def view(session: Session, base: int, meta: Meta, may_escape: bool, /) -> int | None:
    """None if it may reach beyond the memory of its base."""

@type_check_only
class Lowered:
    route: int
    tensors: list[int]  # For each result.
    dropped_arg: int  # Unless it is 0, the host's step must pass None in its place.
    reason: str | None  # Why it falls back.

def call(
    session: Session,
    /,
    *,
    name: str,
    source: str,
    step: int,
    args: list[Any],
    results: list[Any],
    has_effects: bool,
    checkpoint: int,
    is_backward: bool,
    is_guard: bool,
    is_hosts: bool,
    writes_in_place: bool,
    generator: object | None,
) -> Lowered:
    """The arguments are the fields of `fw_aten_call`."""

@type_check_only
class Facts:
    """Of a compiled program."""

    number: int  # In its session.
    steps: int
    kernels: int
    cache_hits: int
    quantized_products: int
    uses_gpu: bool
    has_variants: bool  # A target has chosen a kernel by a symbolic size.
    host_steps: list[int]  # The id of each call of the host.
    warning: str | None  # Why a kernel is a slower one than was planned.
    log: str

@type_check_only
class ForwardHalf:
    forward: Facts
    guards: Facts | None  # If they were moved to a program that must run first.
    saved_inputs: list[int | None]  # For each saved tensor, which input it is.
    saved_size_count: int

def compile(
    session: Session,
    /,
    *,
    outputs: list[Any],
    forward_outputs: int,
    disabled: str,
    verifies: bool,
    logs: bool,
    allows_fp8: bool,
    tunes: bool,
    freezes: bool,
    repeats: bool,
    is_training_step: bool,
    keeps_journal: bool,
    memory_budget: float,
) -> ForwardHalf:
    """With -1 forward outputs there is no backward half."""

def compile_variant(session: Session, number: int, symbols: bytes, /) -> Facts:
    """The graph of a program, compiled for these values of its symbols."""

def find_variant(session: Session, numbers: list[int], inputs: list[Any], /) -> int | bytes:
    """Which of these programs is the first to suit the inputs' sizes, or else the values of the symbols."""

def compile_backward(session: Session, present_tangents: bytes, wanted: bytes, /) -> Facts: ...
def backward_reads(session: Session, present_tangents: bytes, wanted: bytes, /) -> bytes: ...

@type_check_only
class FrozenHalves:
    once: Facts
    rest: Facts
    checksums: Facts  # Of the inputs that `once` reads.
    is_read_once: bytes  # For each input.

def freeze(session: Session, is_weight: bytes, /) -> FrozenHalves: ...
def overlap_rules(inputs: list[Any], /) -> bytes:
    """Each has a `position`, `element_bytes` and a `sharing`."""

def overlaps_hold(inputs: tuple[Any, ...], rules: bytes, /) -> bool: ...
def export(
    session: Session,
    /,
    *,
    path: bytes,
    outputs: list[Any],
    output_names: list[str],
    roles: list[Any],
    conditions: list[Any],
    blobs: list[Any],
) -> None:
    """`_export/write.py` has the records for the last three."""

@type_check_only
class PortFacts:
    name: bytes
    dtype: str
    sizes: tuple[int, ...]  # One that varies is negative.
    description: str
    is_written: bool

@type_check_only
class LoadedModel:
    model: object
    inputs: list[PortFacts]
    outputs: list[PortFacts]
    description: bytes

def load_model(
    path: bytes, device: str, threads: int, nvrtc: str | None, cublaslt: str | None, /
) -> LoadedModel: ...
def new_instance(model: object, /) -> object: ...
def generate(
    instance: object, prompt: int, length: int, most: int, seed: int, on_token: Callable[[int], bool], /
) -> None: ...
def run_instance(
    instance: object, inputs: list[tuple[int, tuple[int, ...], int]], /
) -> list[tuple[tuple[int, ...], bytearray]]: ...
def repeat(
    session: Session,
    program: int,
    steps: list[Step],
    inputs: list[Any],
    settings: int,
    replays: Replays | None,
    repetition: object,
    /,
) -> bool:
    """Like `run`, for a loop. It gives whether a CUDA graph was launched."""

def run(
    session: Session,
    program: int,
    steps: list[Step],
    inputs: list[Any],
    settings: int = 0,
    replays: Replays | None = None,
    allocate_saved: Callable[..., Any] | None = None,
    first_saved: int = 0,
    ready: list[Any] = ...,
    observe: Callable[[int, bytes, tuple[int, int, int]], None] = ...,
    /,
) -> tuple[list[Any], bool]:
    """The outputs, and whether a CUDA graph was launched. Empties the list of inputs.

    `allocate_saved` makes the outputs from `first_saved` on, in place of the host's `allocate`. It is told
    each one's position among those. It is not asked where `ready` has None, or a tensor of the right layout.
    `observe` gets each step's number and the symbols before it runs, and then the number past the last.
    With those come the `fw_task_counts` of the step before.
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

def philox_word(key: int, stream: int, position: int, /) -> int: ...
def cache_directory(home: bytes, /) -> bytes | None:
    """That of CUDA kernels, unless its path is too long."""

def is_cache_entry(name: bytes, /) -> bool: ...
def read_cached(directory: bytes, key: str, /) -> bytes | None: ...
def write_cached(directory: bytes, key: str, contents: bytes, /) -> None: ...
def filter_event(monitor: object, frame: object, event: str, argument: object, /) -> None:
    """Calls the monitor's `on_event` with the other three, unless its tables say that there is no need."""

def id(value: object, /) -> int:
    """Quicker than the builtin, which a recording intercepts, and which calls every audit hook."""

def pause_watching(pauses: bool, /) -> None:
    """Stops this thread's handlers of native calls, and from Python 3.11 on its profiler. Pauses nest."""

def profiler_function(profiler: object, /) -> int:
    """The address of the C function that goes with what `sys.getprofile` gives, or 0."""

def restore_profiler(function: int, profiler: object, /) -> None: ...
def intercept(native: object, /) -> bool:
    """Has its calls go to each thread's handlers first, if it is of a kind that allows that. These nest.

    `set.__iter__` stands for every iteration over a set or a frozenset, which a handler cannot replace.
    """

def stop_intercepting(native: object, /) -> None: ...
def set_handlers(handlers: dict[int, Any] | None, /) -> dict[int, Any] | None:
    """This thread's, by the identity of what they handle. Returns the earlier ones.

    A handler takes the callable, a tuple and a dict. It returns None, or those three for another call to
    make. In a tuple, it is followed by the only classes of a first argument that it is for.
    """

def guards(root: object, register_count: int, absent: object, /) -> Guards:
    """From a tree of `Check` in `_capture/guard/guards.py`. It borrows the objects that they name."""

@overload
def match(guards: Guards, call: object, /) -> list[Any] | None:
    """The registers, if every check passes."""

@overload
def match(guards: Guards, call: object, explains: bool, /) -> list[Any] | int:
    """Or else the position of the check that failed, counting parents before their children."""
