"""The recordings of one function, and the choice of how each of its calls runs.

A call is matched against the guards of each recording, and the first that holds is replayed. Otherwise the
call is recorded. If it cannot be, it runs as Python, plainly or with each of its modules compiled by itself.
"""

import contextlib
import dataclasses
import enum
import functools
import inspect
import threading
import time
import types
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from fatwood import _core
from fatwood._capture import offloading, prologue, scope
from fatwood._capture.kept import store
from fatwood._capture.oracle import Oracle
from fatwood._capture.record.recorder import Read, Way
from fatwood._capture.record.symbols import History
from fatwood._capture.recording import Recording
from fatwood._capture.refusal import Miss, Refusal
from fatwood._capture.replay import faults
from fatwood._capture.replay.replay import Replay
from fatwood._capture.scope import thread
from fatwood._capture.updates import Updates
from fatwood._capture.watch.kinds import Kind, structure_of
from fatwood._capture.watch.monitor import call_for_the_user, can_watch
from fatwood._diagnostics import journal, uncompiled
from fatwood._diagnostics.stats import counted_recording
from fatwood._options import Options
from fatwood._pytorch import distributed, eager

MOST_RECORDINGS = 16
MOST_VALUES_READ = 2  # At one line, before it is taken to read a new one at every call.
MOST_LOOPS = 32  # Kinds of step, for one model.
MOST_OPTIMIZER_STEPS = 8  # A function that takes more is a loop of training, and not a step.
ATTEMPTS = 2
SEARCH_DEPTH = 4

# How long a call waits for another thread's recording. That thread may itself be waiting for this one, which
# is likelier while it is in the user's function.
SECONDS_FOR_A_CALL, SECONDS_FOR_A_RECORDING = 0.5, 30.0

Function = Callable[..., Any]
Kwargs = dict[str, Any]


class PythonMode(enum.Enum):
    """How a call ran, if not as a replay."""

    PLAIN = enum.auto()
    BY_MODULE = enum.auto()
    WITHOUT_TENSORS = enum.auto()  # By module too, but only its run shows whether it calls any.


_caches: "weakref.WeakSet[Cache]" = weakref.WeakSet()


def forget_all() -> None:
    for cache in list(_caches):
        cache.forget()


class CacheGroup:
    """What one use of `fatwood.compile` shares with the modules that it falls back to."""

    def __init__(self, options: Options, wrap_module: Callable[[Any, "Cache"], Any], *, strict: bool) -> None:
        self.options, self.strict, self._wrap_module = options, strict, wrap_module
        self.warner = uncompiled.Warner("Fatwood runs calls as Python.")
        self._modules, self._entries, self._loops = (WeakIdKeyDictionary() for _ in range(3))
        self.is_offloading = False  # Once it is, modules that are alike share a cache.
        self._alike: weakref.WeakValueDictionary[Any, Cache] = weakref.WeakValueDictionary()
        self.updates = Updates(lambda: Cache(CacheGroup(options, wrap_module, strict=strict)).call)

    def loop_cache(self, model: torch.nn.Module, kind: Any) -> "Cache":
        """For the step of one kind of loop. Frozen weights would have to be checked at each step."""
        caches = self._loops.setdefault(model, {})
        options = dataclasses.replace(self.options, freeze=False, repeats=True)
        cache: Cache = caches.pop(kind, None) or Cache(
            CacheGroup(options, self._wrap_module, strict=self.strict)
        )
        caches[kind] = cache
        for stale in list(caches)[:-MOST_LOOPS]:
            caches.pop(stale, None)
        return cache

    def call_module(self, module: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
        if hasattr(type(module), "_fatwood_cache") and module._fatwood_cache._group is self:
            return scope.plain_module_call(module, *args, **kwargs)  # A method of a proxy calls the proxy.
        cache = self._modules.get(module) or self._modules.setdefault(module, self._new_cache(module))
        # The hooks of these must run as Python, around a compiled `forward`.
        if distributed.is_sharded(module) or scope.has_moving_hook(module) or offloading.is_hooked(module):
            return scope.plain_module_call(self._wrap_module(module, cache), *args, **kwargs)
        return cache.call(types.MethodType(scope.plain_module_call, module), args, kwargs)

    def call_entry(self, method: Function, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """For a method that a library treats as it does `forward`."""
        module = getattr(module, "_fatwood_original", module)
        caches = self._entries.setdefault(module, {})
        cache = caches.get(method) or caches.setdefault(method, Cache(self, is_tentative=True))
        return cache.call(types.MethodType(method, module), args, kwargs)

    def _new_cache(self, module: torch.nn.Module) -> "Cache":
        self.is_offloading |= offloading.moves_weights(module)
        cache = Cache(self)
        return self._alike.setdefault(offloading.likeness(module), cache) if self.is_offloading else cache


class Cache:
    def __init__(self, group: CacheGroup, *, is_tentative: bool = False) -> None:
        """If it `is_tentative`, a call that cannot be recorded whole is meant to run in parts."""
        self._group, self._is_tentative = group, is_tentative
        self._recorder = threading.RLock()  # Nobody waits long for it.
        self._compiler = threading.RLock()
        self._is_in_a_call = False
        self.forget()
        _caches.add(self)

    @property
    def settings(self) -> tuple[Options, bool]:
        return self._group.options, self._group.strict

    def forget(self) -> None:
        self._replays: list[Replay] = []
        self._recordings = 0
        self._takes_steps = False  # Whether a call has been seen to be a training step.
        self._calls_no_module = (
            False  # Whether such a call has shown that, so that only a recording can help.
        )
        self._history = History()
        self._refusals: dict[Any, Refusal] = {}
        self._distributed: set[Any] = set()  # The kinds of call that are compiled in parts.
        # For a kind of call, a module in it whose weights are moved. It holds while they are.
        self._offloaded: dict[Any, weakref.ref[torch.nn.Module]] = {}
        self._attempts: Counter[Any] = Counter()
        self._values_read: dict[Any, set[str]] = defaultdict(set)

    def call(self, function: Function, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
        if thread.group:
            thread.compiled_calls += 1
        if thread.is_inlining:
            return self._call_inside_another(function, args, kwargs)
        if type(function) is functools.partial and (hooked := offloading.around(function, self.call)):
            return hooked(*args, **kwargs)
        if eager.saved_tensor_hooks(True) is None:
            return self._choose(function, args, kwargs, [None], 0)
        if checkpoint := eager.open_checkpoint():
            choices = scope.choices_of(checkpoint)
            choices.append(None)
            return self._choose(function, args, kwargs, choices, len(choices) - 1)
        choice = next(thread.choices, None) if thread.choices else None
        if isinstance(choice, PythonMode):
            return self._run_as_python(choice, function, args, kwargs)
        if choice and (registers := choice.match((args, kwargs, function))) is not None:
            return choice.run(registers)
        return self._choose(function, args, kwargs, [None], 0)

    def call_by_module(self, function: Function, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
        """Runs it as Python, and compiles the modules that it calls."""
        if not thread.may_compile:
            return call_for_the_user(function, args, kwargs)
        is_outermost, before = thread.group is None, thread.compiled_calls
        with scope.compiling_modules(self._group):
            result = call_for_the_user(function, args, kwargs)
        if is_outermost and (thread.compiled_calls > before or _holds_tensor((args, kwargs), SEARCH_DEPTH)):
            is_of_a_module = isinstance(getattr(function, "__self__", None), torch.nn.Module)
            _count_in_parts(
                function, "is a method other than `forward`" if is_of_a_module else "is a pipeline's"
            )
        return result

    def find_replay(self, function: Function, args: tuple[Any, ...]) -> tuple[Replay | None, list[Any]]:
        """The one that this call would use, with its registers."""
        call: Any = args, {}, function
        for replay in self._replays:
            if (registers := replay.match(call)) is not None and self._is_usable(replay, call):
                return replay, registers
        return None, []

    def try_last(self, replay: Replay) -> None:
        """For one whose plan has found other values than those that it was recorded with."""
        self._replays = sorted(self._replays, key=lambda other: other is replay)

    def _call_inside_another(self, function: Function, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
        if thread.may_compile:
            with eager.outside_modes(), scope.changed(is_inlining=False, recording=None):
                return self.call(function, args, kwargs)
        if (checkpoint := eager.open_checkpoint()) not in (None, thread.checkpoint):
            scope.choices_of(checkpoint).append(PythonMode.PLAIN)
        with scope.inlining(thread.recording):
            return call_for_the_user(function, args, kwargs)

    def _choose(
        self, function: Function, args: tuple[Any, ...], kwargs: Kwargs, choices: list[Any], position: int
    ) -> Any:
        """Runs the call, and notes how in `choices[position]`, for a checkpoint to recompute it alike."""
        call, replays = (args, kwargs, function), self._replays
        fault = None
        for replay in replays:
            if (registers := replay.match(call)) is None or not self._is_usable(replay, call):
                continue
            try:
                if not replay.preview:
                    choices[position] = replay
                    return replay.run(registers)
                oracle = Oracle(replay, registers)
            except faults.Fault as raised:
                fault = raised
                break
            except Miss:
                continue
            choices[position] = PythonMode.PLAIN
            return self._run_for_oracle(oracle, call)
        if fault:
            choices[position] = PythonMode.PLAIN
            return self._rerun(replay, fault, call)
        choice = self._mode_of_kind(call)
        if not choice and (rest := prologue.run(function, args, kwargs)):
            return self._choose(*rest, choices, position)
        if choice is PythonMode.WITHOUT_TENSORS:
            choices[position] = PythonMode.BY_MODULE
            return self._run_without_tensors(function, args, kwargs)
        if choice := choice or self._mode_after_refusal(call):
            choices[position] = choice
            return self._run_as_python(choice, function, args, kwargs)
        choices[position] = PythonMode.PLAIN
        if not self._become_the_recorder():
            self._report(
                function,
                Refusal("is being recorded by another thread", _definition(function)),
                is_final=False,
            )
            return self._run_as_python(PythonMode.PLAIN, function, args, kwargs)
        try:
            if self._replays is replays and not self._restore(call):
                with counted_recording():
                    return self._record(call)
        finally:
            self._recorder.release()
        # The new recording may be the one needed.
        return self._choose(function, args, kwargs, choices, position)

    def _restore(self, call: Any) -> bool:
        """Whether an earlier process has kept a recording for this call."""
        if replay := store.restore(call, self._group.options):
            self._replays = [replay, *self._replays]
        return replay is not None

    def _run_for_oracle(self, oracle: Oracle, call: Any) -> Any:
        args, kwargs, function = call
        with Recording(function, args, kwargs, _name(function), _definition(function)) as recording:
            with scope.compiling_modules(self._group), scope.inlining(recording):
                result = recording.run()
            with scope.inlining(None):
                oracle.check(recording, result)
        return result

    def _become_the_recorder(self) -> bool:
        deadline = time.monotonic() + SECONDS_FOR_A_RECORDING
        while not self._recorder.acquire(timeout=SECONDS_FOR_A_CALL):
            if self._is_in_a_call or time.monotonic() > deadline:
                return False
        return True

    def _rerun(self, replay: Replay, fault: faults.Fault, call: Any) -> Any:
        args, kwargs, function = call
        refusal = Refusal(fault.reason, _definition(function))
        self._report(function, refusal, is_final=False)
        result, is_at_fault = faults.rerun(
            lambda: self._run_as_python(PythonMode.PLAIN, function, args, kwargs), fault
        )
        if is_at_fault:
            self._replays = [other for other in self._replays if other is not replay]
            self._refusals[_kind_of(call)] = refusal
            faults.report(fault, _name(function), strict=self._group.strict)
        return result

    def _is_usable(self, replay: Replay, call: Any) -> bool:
        reason: str | None
        if replay.keep:
            self._keep(replay, call)
        if replay.unfit:
            reason = replay.unfit
        elif "compiled" in vars(replay) or not (reason := self._compile(replay)):
            return True
        self._replays = [other for other in self._replays if other is not replay]
        self._refusals[_kind_of(call)] = Refusal(reason, _definition(call[2]))
        return False

    def _keep(self, replay: Replay, call: Any) -> None:
        with self._compiler:  # Compiling takes the graph apart.
            keep, replay.keep = replay.keep, None
            if keep and "compiled" not in vars(replay):
                keep(replay, call)

    def _compile(self, replay: Replay) -> str | None:
        """Returns why it cannot."""
        try:
            with self._compiler:
                replay.compiled  # noqa: B018
        except (_core.UnsupportedError, _core.UnavailableError) as error:
            if not self._group.options.fallback:
                raise
            if isinstance(error, _core.UnavailableError):
                self._warn(str(error))
            return uncompiled.failure_of(error)
        return None

    def _mode_of_kind(self, call: Any) -> PythonMode | None:
        """For the calls that are never recorded."""
        args, kwargs, function = call
        if transform := eager.active_transform():
            self._report(function, Refusal(f"is called under {transform}", _definition(function)))
            return PythonMode.PLAIN
        is_a_step = self._takes_steps or _is_of_an_optimizer(function)
        if scope.starts_a_loop(function):
            return PythonMode.BY_MODULE
        if not (is_a_step or _holds_tensor((args, kwargs), SEARCH_DEPTH)):
            if self._calls_no_module and not self._refusals and self._recordings < MOST_RECORDINGS:
                return None
            return PythonMode.WITHOUT_TENSORS
        kind = _kind_of(call)
        if kind in self._distributed or distributed.spans_collectives(getattr(function, "__self__", None)):
            self._distributed.add(kind)
            _count_in_parts(function, "has modules that are distributed")
            return PythonMode.BY_MODULE
        if self._is_offloaded(kind, function):
            _count_in_parts(function, offloading.REASON)
            return PythonMode.BY_MODULE
        return None

    def _run_without_tensors(self, function: Function, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
        before = thread.compiled_calls, thread.optimizer_steps
        result = self._run_as_python(PythonMode.BY_MODULE, function, args, kwargs)
        self._calls_no_module = before == (thread.compiled_calls, thread.optimizer_steps)
        if not self._calls_no_module or not (self._refusals or self._recordings >= MOST_RECORDINGS):
            _count_in_parts(function, "takes no tensors")
        else:
            refusal = next(iter(self._refusals.values()), None) or self._refusal_at_limit(
                (args, kwargs, function)
            )
            self._report(function, refusal, is_final=False)
        return result

    def _is_offloaded(self, kind: Any, function: Function) -> bool:
        """A search of the model is only made in the place of a recording."""
        if kind in self._offloaded and offloading.moves_weights(self._offloaded[kind]()):
            return True
        is_refused = kind in self._refusals or self._recordings >= MOST_RECORDINGS
        found = None if is_refused else offloading.first_inside(getattr(function, "__self__", None))
        if found is not None:
            self._offloaded[kind], self._group.is_offloading = weakref.ref(found), True
        return found is not None

    def _mode_after_refusal(self, call: Any) -> PythonMode | None:
        function = call[2]
        refusal = self._refusals.get(_kind_of(call))
        if not refusal and self._recordings >= MOST_RECORDINGS:
            refusal = self._refusal_at_limit(call)
            if not self._is_tentative:
                self._warn(f"{_name(function)}: {refusal}")
        if not refusal and not can_watch():
            self._report(
                function, Refusal("is called from a debugger", _definition(function)), is_final=False
            )
            return PythonMode.PLAIN
        if refusal:
            self._report_refusal(function, refusal)
        return PythonMode.BY_MODULE if refusal else None

    def _refusal_at_limit(self, call: Any) -> Refusal:
        changed = next(filter(None, (replay.guards.difference(call) for replay in self._replays)), None)
        reason = (
            f"has been recorded {MOST_RECORDINGS} times, and {changed or 'a size or a value'} is new again"
        )
        if not self._history.failures:
            return Refusal(reason, _definition(call[2]))
        failure = self._history.failures[-1]
        return Refusal(f"{reason}. With symbols for what changes it {failure.reason}", failure.line)

    def _run_as_python(
        self, mode: PythonMode, function: Function, args: tuple[Any, ...], kwargs: Kwargs
    ) -> Any:
        is_plain, before = mode is PythonMode.PLAIN, thread.optimizer_steps
        is_inside = thread.group is self._group and self._group.is_offloading  # Entering costs a small layer.
        with contextlib.ExitStack() as stack:
            if is_plain:
                stack.enter_context(scope.inlining(None))
            elif not is_inside:
                stack.enter_context(scope.compiling_modules(self._group))
            result = function(*args, **kwargs)
        self._takes_steps |= 0 < thread.optimizer_steps - before <= MOST_OPTIMIZER_STEPS
        return result

    def _record(self, call: Any) -> Any:
        args, kwargs, function = call
        kind = _kind_of(call)
        if self._replays:
            changed = self._replays[0].guards.difference(call) or "a size or a value that it reads"
            journal.note(
                journal.Event(
                    journal.Kind.RECOMPILE, _name(function), f"{changed} has changed", _definition(function)
                )
            )
        title, line = _name(function), _definition(function)
        with Recording(function, args, kwargs, title, line, is_tentative=self._is_tentative) as recording:
            with scope.compiling_modules(self._group), scope.inlining(recording):
                self._is_in_a_call = True
                try:
                    result = recording.run()
                finally:
                    self._is_in_a_call = False
            with scope.compiling_modules(self._group), scope.inlining(None):
                varying = self._varying_ints(recording.reads)
                replay = recording.conclude(result, self._history, self._group.options, varying)
                self._note_reads(recording, recording.reads)
                self._note_reads(recording, recording.checks, len(recording.reads))
                replay = None if recording.refusal else replay
            if replay:
                self._recordings += 1
                self._replays = [replay, *self._replays]
        if replay and not self._group.options.fallback:
            self._compile(replay)
        if recording.offloaded is not None:
            self._offloaded[kind] = weakref.ref(recording.offloaded)
            _count_in_parts(function, offloading.REASON)
        elif refusal := recording.refusal:
            self._attempts[kind] += 1
            is_final = not refusal.is_transient or self._attempts[kind] >= ATTEMPTS
            if is_final:
                self._refusals[kind] = refusal
            self._report_refusal(function, refusal, is_final=is_final and not self._calls_no_module)
        return result

    def _varying_ints(self, reads: list[Read]) -> set[int]:
        """The positions of those that have given other ints in an earlier recording."""
        return {
            position
            for position, read in enumerate(reads)
            if read.is_checked
            and set(map(type, read.value if type(read.value) is list else [read.value])) == {int}
            if self._values_read[position, read.line] - {repr(read.value)}
        }

    def _note_reads(self, recording: Recording, reads: list[Read], first: int = 0) -> None:
        for position, read in enumerate(reads, first):
            seen = self._values_read[position, read.line]
            seen.add(repr(read.value))
            if read.is_checked and len(seen) > MOST_VALUES_READ and not recording.refusal:
                is_drawn = any(other.way is Way.DRAWN for other in recording.reads)
                source = "a tensor or a random draw" if is_drawn else "a tensor"
                reason = f"reads a value from {source} that changes from call to call"
                recording.refusal = Refusal(reason, read.line)
                self._replays = [replay for replay in self._replays if not replay.has_guards]

    def _report_refusal(self, function: Function, refusal: Refusal, *, is_final: bool = True) -> None:
        if self._is_tentative:
            _count_in_parts(function, refusal.reason)
        else:
            self._report(function, refusal, is_final=is_final)

    def _report(self, function: Function, refusal: Refusal, *, is_final: bool = True) -> None:
        if self._group.strict and is_final:
            raise _core.UnsupportedError(f"Fatwood cannot replay {_name(function)}: {refusal}")
        uncompiled.count(_name(function), refusal.reason, refusal.line)

    def _warn(self, message: str) -> None:
        if not self._group.strict:
            self._group.warner.warn(None, message)  # Once for a model, whichever of its modules it is about.


def _count_in_parts(function: Function, reason: str) -> None:
    uncompiled.count_in_parts(_name(function), reason, _definition(function))


def _defining_function(function: Any) -> Any:
    if getattr(function, "__func__", None) is scope.plain_module_call:
        function = function.__self__.forward
    elif getattr(function, "func", None) is prologue.resume:
        function = function.args[0]
    return inspect.unwrap(getattr(function, "__func__", None) or getattr(function, "func", function))


def _is_of_an_optimizer(function: Function) -> bool:
    """A scheduler replaces the bound `step` by a function that wraps it."""
    is_step = getattr(function, "__name__", None) == "step"
    is_bound = isinstance(getattr(function, "__self__", None), torch.optim.Optimizer)
    return is_step and (is_bound or hasattr(function, eager.SCHEDULED_STEP))


def _name(function: Function) -> str:
    defined = _defining_function(function)
    return str(getattr(defined, "__qualname__", type(defined).__qualname__))


def _definition(function: Function) -> str:
    code = getattr(_defining_function(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else "an unknown line"


def _kind_of(call: Any) -> Any:
    """What calls have in common if a refusal of one is taken to hold for the other."""
    args, kwargs, function = call
    values = (getattr(function, "__self__", None), *args, *kwargs.values())
    switches = [
        v if type(v) is bool else v.training if isinstance(v, torch.nn.Module) else type(v) for v in values
    ]
    return torch.is_grad_enabled(), *kwargs, *switches


def _holds_tensor(value: Any, depth: int) -> bool:
    """The weights of a module do not count."""
    structure = structure_of(type(value))
    if structure.kind is Kind.TENSOR or depth < 0 or isinstance(value, torch.nn.Module):
        return structure.kind is Kind.TENSOR
    parts: list[Any] = [getattr(value, name, None) for name in structure.fields if structure.base]
    if structure.kind in (Kind.TUPLE, Kind.LIST, Kind.DICT):
        parts += dict.values(value) if isinstance(value, dict) else value
    if structure.has_dict:
        parts += vars(value).values()
    return any(_holds_tensor(part, depth - 1) for part in parts)
