"""Which recordings are kept, under which key, and how one is put back to use.

Only a recording with symbols is kept, since its rehearsal is what costs most, and only once a later call has
passed its guards. The key merely makes it likely that an entry applies. The guards decide that.
"""

import functools
import hashlib
import json
import logging
import os
import sys
import types
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch

from fatwood import _core
from fatwood._capture.guard.guards import Check, Guards
from fatwood._capture.kept import NotKeptError, texts
from fatwood._capture.record.isolation import codes_in
from fatwood._capture.record.trace import Trace
from fatwood._capture.replay.replay import Replay
from fatwood._capture.watch.kinds import Kind, structure_of
from fatwood._capture.watch.monitor import Monitor
from fatwood._capture.watch.nodes import attributes_of, items_of
from fatwood._capture.watch.origins import is_library
from fatwood._diagnostics.stats import totals
from fatwood._options import Options
from fatwood._pytorch import eager
from fatwood._system import cache, collector

FEWEST_NODES = 200  # A smaller graph is recorded again in no time, unless it is the step of a loop.
KEY_DEPTH, MOST_IN_A_KEY = 4, 32  # How far a key looks into the arguments, and at how many items of each.
ATTEMPTS = 2  # The first call in a process may set up state that the kept recording expects.

log = logging.getLogger("fatwood")

_attempts: dict[str, int] = {}  # By key. What this process has kept or restored, it never restores again.


def _is_on(options: Options) -> bool:
    return os.environ.get("FATWOOD_KEEP_RECORDINGS") != "0" and not options.verify


def keeper(
    trace: Trace, guards: Guards, monitor: Monitor, options: Options
) -> Callable[[Replay, Any], None] | None:
    """If the trace's replay is worth keeping, a function that does so, given a call that it matches."""
    root, guards.root = guards.root, None
    is_large = options.repeats or len(trace.tape.graph.nodes) >= FEWEST_NODES
    if not (root and _is_on(options) and trace.holds and is_large) or trace.gradients or trace.step:
        return None
    state, accidents = monitor.state, monitor.calls.accidents
    if accidents.may_matter(state):
        log.debug("A recording is not kept: it may depend on an address, or on the order of a set")
        return None
    codes = [code for (_, namespace), code in state.entered.items() if not is_library(namespace.before)]
    functions = (node.value for node in state.nodes if node.type is types.FunctionType)
    guarded = {id(code) for function in functions for code in codes_in(function.__code__)}
    for code in (code for code in codes if id(code) not in guarded):
        log.debug("A recording is not kept: it runs %s, which no guard leads to", code.co_name)
        return None
    return functools.partial(_keep, root, accidents.addresses, options)


def _keep(root: Check, addresses: set[int], options: Options, replay: Replay, call: Any) -> None:
    from fatwood._capture.kept import codec

    try:
        with collector.paused(), eager.without_function_modes():
            guards = replay.guards
            parts = {name: _as_message(name, part) for name, part in replay.parts().items()}
            entries = codec.encode((root, guards.register_count, guards.has_overrides, parts), root)
            text = json.dumps(entries, separators=(",", ":"), check_circular=False)
            if any(str(address) in text or f"{address:x}" in text for address in addresses):
                raise NotKeptError("keeps the address of an object")
            _attempts[key := _key_of(call, options)] = ATTEMPTS
            cache.write(key, zlib.compress(text.encode(), 1))
    except Exception as error:  # It is only a cache.
        log.debug("A recording is not kept: it %s", error, exc_info=not isinstance(error, NotKeptError))


def _as_message(name: str, part: Any) -> Any:
    if type(part) is not str:
        return part
    may_quote_a_key = name == "_obstacle" and "[" in part
    return texts.Public("changes its state" if may_quote_a_key else part)


def restore(call: Any, options: Options) -> Replay | None:
    """One that matches the call, and has been compiled."""
    try:
        with collector.paused(), eager.without_function_modes():
            key = _key_of(call, options) if _is_on(options) else ""
            contents = cache.read(key) if key and _attempts.get(key, 0) < ATTEMPTS else None
            if not contents:
                return None
            _attempts[key] = _attempts.get(key, 0) + 1
            replay = _decoded(contents, call)
        if replay.match(call) is None:
            raise NotKeptError(f"differs in {replay.guards.difference(call) or 'a size'}")
        replay.compiled  # noqa: B018
    except Exception as error:  # It is only a cache.
        log.debug("A kept recording is not used: it %s", error, exc_info=not isinstance(error, NotKeptError))
        return None
    _attempts[key] = ATTEMPTS
    totals.restored_recordings += 1
    return replay


def _decoded(contents: bytes, call: Any) -> Replay:
    from fatwood._capture.kept import codec

    root, register_count, has_overrides, parts = codec.decode(json.loads(zlib.decompress(contents)), call)
    guards = Guards(root, {}, register_count, has_overrides=has_overrides)
    guards.root = None
    return Replay.from_parts(parts, guards)


def _key_of(call: Any, options: Options) -> str:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    parts = _installation(), options, torch.is_grad_enabled(), *map(torch.cuda.get_device_name, gpus)
    return hashlib.sha256(repr([*parts, *_outline(call, KEY_DEPTH)]).encode()).hexdigest()


def _outline(value: Any, depth: int) -> Iterator[Any]:
    """What tells one function's or one model's calls from another's, whatever their sizes."""
    structure = structure_of(type(value))
    yield value.__qualname__ if type(value) is types.FunctionType else type(value).__qualname__
    if type(value) is types.FunctionType:
        yield value.__code__.co_filename
    elif structure.kind is Kind.TENSOR:
        yield value.dtype, value.device, [size == 1 for size in value.shape] if not value.is_nested else None
    elif isinstance(value, torch.nn.Module):
        yield [(weight.dtype, weight.device, weight.numel()) for weight in torch.nn.Module.parameters(value)]
    elif depth:
        parts = [getattr(value, name) for name in structure.fields] if type(value) is types.MethodType else []
        if structure.base and structure.kind in (Kind.TUPLE, Kind.LIST, Kind.DICT):
            parts += dict.values(value) if isinstance(value, dict) else items_of(value)
        if structure.base and structure.has_dict:
            parts += attributes_of(value).values()
        for part in parts[:MOST_IN_A_KEY]:
            yield from _outline(part, depth - 1)


@functools.cache
def _installation() -> str:
    """The libraries that guards take for granted. A frozen app has them in its own file."""
    folder = os.path.dirname(_core.__file__)
    paths = [
        os.path.join(inner, name)
        for inner, _, names in os.walk(folder)
        for name in names
        if not name.endswith(".pyc")
    ]
    paths += [path for path in (sys.executable, torch.__file__) if os.path.isfile(path)]
    stamps = sorted((path, (status := os.stat(path)).st_size, status.st_mtime_ns) for path in paths)
    versions = (
        sys.version,
        sys.flags.optimize,
        torch.__version__,
        torch.version.git_version,
        numpy.__version__,
    )
    return repr((stamps, versions, torch.backends.cpu.get_cpu_capability()))
