"""Runs one call for real, and makes a replay of it or finds why there can be none.

`run` calls the function while a monitor watches its Python and a recorder its operators. `conclude` then
finds what the call has changed, rehearses it on fake tensors if it needs gradients or symbols, and writes its
guards. A refusal ends the recording, and the user's call goes on.
"""

import contextlib
import functools
import gc
import itertools
import logging
from collections.abc import Callable
from typing import Any

import torch

from fatwood._capture import offloading
from fatwood._capture.guard.guards import GuardWriter
from fatwood._capture.kept import store
from fatwood._capture.record.counts import Wishes
from fatwood._capture.record.effects import Effects
from fatwood._capture.record.escapes import Escapes
from fatwood._capture.record.generators import free_generators, make_private
from fatwood._capture.record.inputs import Inputs
from fatwood._capture.record.isolation import Isolation, is_only_thread
from fatwood._capture.record.modes import Modes
from fatwood._capture.record.overlaps import lay_out, overlapping_groups
from fatwood._capture.record.recorder import Read, Recorder, Way
from fatwood._capture.record.results import Results
from fatwood._capture.record.symbols import History, Symbols
from fatwood._capture.record.trace import Trace
from fatwood._capture.refusal import Refusal, UnreplayableError
from fatwood._capture.replay.edits import Edits, edited
from fatwood._capture.replay.faults import may_raise
from fatwood._capture.replay.replay import Replay
from fatwood._capture.watch import logs
from fatwood._capture.watch.changes import Change, find_changes
from fatwood._capture.watch.kinds import Kind
from fatwood._capture.watch.late_reads import Places, Snapshot
from fatwood._capture.watch.monitor import Monitor
from fatwood._capture.watch.origins import user_line
from fatwood._options import Options
from fatwood._pytorch import cublas, eager
from fatwood._system import collector

log = logging.getLogger("fatwood")

# A longer call is a loop over tiles or frames, whose modules are compiled far sooner than all of it is.
MOST_TENTATIVE_OPERATORS = 4096


class Recording:
    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        title: str,
        line: str,
        *,
        is_tentative: bool = False,
    ) -> None:
        """A call `is_tentative` if compiling each of its modules is nearly as good as compiling it whole."""
        self._is_tentative = is_tentative
        self.refusal: Refusal | None = None
        self.checks: list[Read] = []  # Like `reads`, but known only after `conclude`.
        self.offloaded: torch.nn.Module | None = None  # The module that it was given up for, if any.
        self.title, self._line = title, line
        self._call = function, args, kwargs
        self._live = contextlib.ExitStack()  # It is closed when the call is no longer watched,
        self._ending = contextlib.ExitStack()  # and this when the state has been released.
        self._is_running = self._is_rehearsing = False
        self._failure: UnreplayableError | None = None
        self._had_other_threads = not is_only_thread()
        self._monitor = Monitor(self._refuse)
        self._state = self._monitor.state
        with collector.paused():
            self._state.start(function, args, kwargs)
        self._inputs = Inputs(self._state, self._refuse)
        self._recorder = Recorder(self._inputs, self._monitor, self._refuse)
        if is_tentative:
            self._recorder.most_operators = MOST_TENTATIVE_OPERATORS
        self._escapes = Escapes(self._recorder, self._inputs, self._monitor, self._refuse)
        Effects(self._recorder, self._monitor)
        self._modes = Modes(self._recorder, self._escapes)

    def __enter__(self) -> "Recording":
        return self

    def __exit__(self, *_: object) -> None:
        self._monitor.calls.release()
        self._recorder.step.release()
        self._inputs.clear()
        self._state.release()
        del self._call, self._inputs, self._monitor, self._recorder, self._escapes, self._modes
        self._ending.close()

    @property
    def reads(self) -> list[Read]:
        return self._recorder.reads

    @property
    def leaves_modules_to_compile(self) -> bool:
        """For the rest of its call. A tentative one may end inside a module that is compiled next time."""
        return self.refusal is not None and not self._is_tentative

    def _refuse(self, reason: str, *, is_transient: bool = False) -> None:
        if self._is_rehearsing:
            self._failure = self._failure or UnreplayableError(reason, line=user_line())
            raise self._failure
        if not self.refusal:
            # The first training step of a process sets up much of autograd and of the optimizers.
            is_transient |= self._is_running and self._recorder.step.is_under_way
            self.refusal = Refusal(reason, user_line() if self._is_running else self._line, is_transient)
            if self._is_running:
                self._recorder.is_on = False
                self._live.close()
                self._finish_spilling()
                self._modes.withdraw()

    def _finish_spilling(self) -> None:
        with eager.without_function_modes():
            self._recorder.spilling.finish(node.value for node in self._inputs)

    def give_up(self, reason: str) -> None:
        self._refuse(reason)

    def meet_offloaded(self, module: torch.nn.Module) -> None:
        if not self.refusal:
            self.offloaded = module
            self._refuse(offloading.REASON)

    def run(self) -> Any:
        function, args, kwargs = self._call
        if self.refusal:
            return function(*args, **kwargs)
        if isinstance(owner := getattr(function, "__self__", None), torch.nn.Module):
            cublas.claim_backward_workspace(owner)
        settings = _settings()
        torch.clear_autocast_cache()  # Or the casts of weights would come from nowhere.
        with self._live:
            self._live.enter_context(collector.only_young())
            self._live.enter_context(self._monitor.watching())
            self._is_running = True
            with self._modes:
                result = self._monitor.call(function, *args, **kwargs)
            self._is_running = False
        torch.clear_autocast_cache()
        if self._recorder.is_on:
            self._finish_spilling()
        self._recorder.finish()
        if not self.refusal:
            self._monitor.finish()
        if settings != _settings() or self._monitor.calls.switched_settings():
            self._refuse("leaves a setting of PyTorch changed", is_transient=True)
        return result

    def changes(self) -> list[Change]:
        return find_changes(self._state) + self._recorder.step.changes()

    def conclude(
        self, result: Any, history: History, options: Options, varying_reads: set[int]
    ) -> Replay | None:
        """None if there is a refusal. The `varying_reads` are to be symbols, if they can."""
        self._ending.enter_context(collector.paused())
        try:
            with eager.without_function_modes():
                real = None if self.refusal else self._real_trace(result)
            return (
                self._replay(self._generalize(real, history, options, varying_reads), real, options)
                if real
                else None
            )
        except UnreplayableError as error:
            self.refusal = Refusal(str(error), error.line or self._line, error.is_transient)
        except RecursionError:
            self.refusal = Refusal("uses objects that are nested too deeply", self._line)
        return None

    def _real_trace(self, result: Any) -> Trace:
        self._state.forget_items(logs.find(self._state))
        tape, step, changes = self._recorder.tape, self._recorder.step, find_changes(self._state)
        for change in changes:
            node = change.node
            if node.kind is Kind.LIST and not node.is_argument and len(change.old) != len(change.new):
                line = self._monitor.calls.writing_lines.get(node)
                raise UnreplayableError(
                    f"changes the length of the list {node.path}", is_transient=True, line=line
                )
        counts = {node for node in self._state.nodes if node.type is itertools.count}
        for node in counts and counts - logs.find(self._state, itertools.count):
            raise UnreplayableError(f"uses {node.path} in another way than `next(name)`")
        appends = logs.changes(logs.appended_to(self._state))
        written = [node.value for node, value in tape.inputs.items() if value in tape.written]
        is_final = counts and tape.has_effects and (appends or written or changes)
        if is_final and not any(x.is_cuda for x in written) and may_raise(tape):
            raise UnreplayableError("takes a count, and could not be undone after a bad index")
        if altered := self._inputs.altered():
            raise UnreplayableError(
                f"changes what {altered.path} is, and not only its values", is_transient=True
            )
        for node, value in tape.inputs.items():
            if value in tape.written and self._inputs[node].requires_grad and not node.value.is_leaf:
                raise UnreplayableError(f"writes to {node.path}, which autograd is following")
        probes = (getattr(call, "__name__", "") for call, _ in self._monitor.calls.probes.values())
        if tape.has_seeds and "initial_seed" in probes:
            raise UnreplayableError("seeds a generator, and asks for a seed")
        for generator in (x for x in tape.generators if isinstance(x, torch.Generator)):
            known = [node.value for node in self._state.nodes if issubclass(node.type, torch.Generator)]
            known += eager.default_generators()
            if eager.identity_of(generator) not in map(eager.identity_of, known):
                raise UnreplayableError("draws from a generator that it has made and not seeded")
        trace = Trace(
            tape,
            Results(self._state, tape, step, result, changes + appends + step.changes()),
            changes,
            self._escapes.fingerprint,
            self._monitor.calls.warnings,
            step=step if step.is_under_way else None,
            appends=appends,
        )
        step.release()
        # Only a gradient that the call has no use for can go early. It may be read, kept or put back.
        used = {*tape.inputs, *trace.results.kept}
        step.cleared &= {c.node for c in step.changes() if self._state.gradients[c.node] not in used}
        if any(
            type(text) is str and text in self._monitor.calls.passing_addresses
            for text in trace.results.fingerprint
        ):
            raise UnreplayableError("gives the address of an object that it has made")
        if not _trains(trace) and tape.leaked_tensors(trace.results.outputs):
            gc.collect()
            for leaked in tape.leaked_tensors(trace.results.outputs):
                line = leaked.meta.get("source")
                raise UnreplayableError(
                    "keeps a tensor where no replay can put it", is_transient=True, line=line
                )
        return trace

    def _generalize(self, real: Trace, history: History, options: Options, varying_reads: set[int]) -> Trace:
        """With as many symbols as it can have, and with its gradients."""
        repeats = options.repeats
        choices = history.choices(self._state, self._inputs, real.changes if repeats else [])
        written = {node for node, value in real.tape.inputs.items() if value in real.tape.written}
        has_unguarded_reads = any(read.way is not Way.FIXED for read in self.reads)
        if overlapping_groups(self._inputs, written):
            if _trains(real) or has_unguarded_reads:
                also = "has gradients" if _trains(real) else "reads a tensor's changing value"
                raise UnreplayableError(f"writes to inputs that overlap, and {also}")
            return real
        own_appends = self._monitor.calls.appends
        is_in_doubt = self._may_be_anothers(real.changes) or (
            self._has_company() and any(len(log.new) != own_appends[log.node] for log in real.appends)
        )
        is_needed = _trains(real) or is_in_doubt or has_unguarded_reads
        # Without a rehearsal, a custom operator's results are guarded, and no input is written in place
        # before.
        has_guards_to_shed = bool(written) and bool(self._recorder.data_sizes)
        if is_needed or self._recorder.has_data_sizes or has_guards_to_shed or varying_reads:
            choices.append(Symbols())
        for symbols in choices:
            symbols.counts = Wishes(varying_reads, options.fallback)
            try:
                return self._rehearse_until_it_holds(real, symbols, repeats=repeats)
            except UnreplayableError as error:
                log.debug("A rehearsal has failed: it %s", error, exc_info=error.__cause__)
                if is_needed and symbols is choices[-1]:
                    error.is_transient |= is_in_doubt
                    raise
                history.failures.append(Refusal(str(error), error.line or self._line))
        return real

    def _has_company(self) -> bool:
        return self._had_other_threads or not is_only_thread()

    def _may_be_anothers(self, changes: list[Change]) -> bool:
        """Whether a rehearsal must show that the call has made these changes, and no other thread meanwhile.

        Where it could have no copy, it is enough that the call's own code sets that name.
        """
        changes = [change for change in changes if not change.node.is_argument]
        if not changes or not self._has_company():
            return False
        isolation = Isolation(self._state)
        return any(isolation.allows(change) or change.key not in self._state.stores for change in changes)

    def _rehearse_until_it_holds(self, real: Trace, symbols: Symbols, *, repeats: bool) -> Trace:
        while True:
            try:
                return self._rehearse(real, symbols, repeats=repeats)
            except UnreplayableError as error:
                if not symbols.counts.retreat():
                    raise
                log.debug("A rehearsal with symbols for counts has failed: it %s", error)

    def _rehearse(self, real: Trace, symbols: Symbols, *, repeats: bool) -> Trace:
        from fatwood._capture.record.rehearsal import Rehearsal

        self._is_rehearsing = True
        self._failure = None
        try:
            rehearsal = Rehearsal(
                self._monitor, self._inputs, self._refuse, real, self._recorder, repeats=repeats
            )
            trace = rehearsal.run(symbols)
        except UnreplayableError:
            raise
        except Exception as error:
            message = str(error).partition("\n")[0][:160]
            raise self._failure or UnreplayableError(
                f"fails on fake tensors ({type(error).__name__}: {message})"
            ) from error
        finally:
            self._is_rehearsing = False
        if self._failure:
            raise self._failure
        return trace

    def _replay(self, trace: Trace, real: Trace, options: Options) -> Replay:
        self.checks = trace.checks
        for position in trace.free_reads:
            self.reads[position].is_checked = False
        for node in self._state.logs.difference(logs.find(self._state)):
            raise UnreplayableError(f"appends to the list {node.path}, and reads it in its backward pass")
        layout = lay_out(self._inputs, trace.tape)
        uses_cuda = any(
            getattr(v.meta.get("val"), "device", None) not in (None, CPU) for v in trace.tape.graph.nodes
        )
        probes = eager.ambient_probes(uses_cuda=uses_cuda, uses_attention=self._escapes.uses_attention)
        if trace.step:
            probes.append((torch.is_anomaly_enabled, ()))
            probes += [(torch.cuda.is_current_stream_capturing, ())] * uses_cuda
        if trace.step and uses_cuda and torch.cuda.is_current_stream_capturing():
            raise UnreplayableError(
                "is a training step inside the capture of a CUDA graph", is_transient=True
            )
        if not options.verify:
            make_private(trace.tape)
            trace.generators = free_generators(self._state, trace, self._monitor.calls.probes.values())
        guards = GuardWriter(self._state, self._inputs, trace, layout.sharing).write(
            [*probes, *self._monitor.calls.probes.values()],
            [
                *trace.tape.inputs,
                *trace.results.kept,
                *trace.generators,
                *edited(self._inputs),
                *(node for node, _ in trace.late_reads),
            ],
        )
        edits = Edits(self._inputs, guards.registers) if edited(self._inputs) else None
        replay = Replay(trace, layout, guards, edits, options, self.title, uses_cuda=uses_cuda)
        replay.keep = store.keeper(trace, guards, self._monitor, options)
        places = Places([(n, node, key) for n, (node, key) in enumerate(trace.late_reads)])
        snapshot = Snapshot(places, [node.value for node, _ in trace.late_reads])
        for tensor in real.results.tensors:
            if tensor.grad_fn:
                tensor.grad_fn.register_prehook(functools.partial(replay.note_backward, snapshot))
        return replay


CPU = torch.device("cpu")


def _settings() -> list[Any]:
    return [call(*args) for call, args in eager.ambient_probes(uses_cuda=False, uses_attention=True)]


def _trains(real: Trace) -> bool:
    return any(tensor.requires_grad for tensor in real.results.tensors)
