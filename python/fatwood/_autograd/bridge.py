"""The autograd nodes of a compiled call.

A call with one result has one node, which runs the compiled backward pass. With several results, autograd
must see which depends on which, and on which inputs, and yet one compiled pass should serve them all. So
there are two layers of nodes:

    loss ──> logits ──┐      A result node has edges to the results that it was computed from, and to the
                      v      input nodes that it reaches. It only puts its tangents aside.
    weights <── input node   There is an input node for each set of results that some inputs share, and it
                             holds the saved tensors of that set. The first to run does the work of all.

The engine runs later nodes first, so the tangents are all there by then. If one comes late, another compiled
pass adds its part. Where the gradient of `logits` is itself wanted, or a compiled pass cannot serve for some
other reason, eager autograd does the work, as rerun.py describes. Then too the tangents wait for each other,
since a custom backward function need not be linear, and must get their sum.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from fatwood._autograd.histories import Group, Histories, mask_of, members, union
from fatwood._autograd.operators import Operators
from fatwood._autograd.rerun import CannotRerunError, Held, History, Holder, Rerun
from fatwood._bridge.results import made_distinct
from fatwood._pytorch import autograd, engine, version_of
from fatwood._run.compiler import Compiled

Tensor = torch.Tensor


class FrontEnd(Protocol):
    def forward(self, inputs: list[Any], symbols: list[Any]) -> list[Any]:
        """Runs the forward program, and leaves the list of inputs as it is."""

    def forward_again(self, inputs: list[Any], symbols: list[Any]) -> list[Any] | None:
        """None if the program does not apply to these inputs."""

    def backward(self, present: bytes, wanted: bytes, inputs: list[Any]) -> list[Any]: ...

    def note_rerun(self, need: str) -> None:
        """A backward pass runs in eager. `need` follows the word "it"."""

    def rerun_error(self, need: str, obstacle: str) -> Exception: ...


@dataclass
class _Share:
    """What an input node stands for."""

    users: int  # A mask of results.
    inputs: list[int] = field(default_factory=list)
    saved: list[int] = field(default_factory=list)
    leads_to: int | None = None  # With no input of its own, it needs an edge to a node that has one.


class Bridge:
    def __init__(
        self,
        compiled: Compiled,
        histories: Histories,
        operators: Operators,
        output_count: int,
        activations: Sequence[int],
        leaves: Sequence[int],
    ) -> None:
        """The backward program gives the gradients of `histories.users`, in that order.

        `leaves` are the outputs that collect gradients. To autograd they are further inputs.
        """
        self.operators, self.output_count, self._leaves = operators, output_count, leaves
        self.groups, self.differentiable = histories.groups, list(histories.users)
        self.tangents = sorted(n for group in self.groups if not group.geometry for n in group.results)
        self.saved_count = compiled.saved_tensor_count
        self._holder = None if operators.obstacle else Holder(operators, activations)
        self.runs_once = set(self.tangents) <= {n for mask in histories.sharers for n in members(mask)}
        self._forks, self._needs = histories.forks, histories.needs
        self.may_split = bool(self._forks or self._needs)
        self._reaches = histories.reaches
        self.is_separable = mask_of(self.differentiable) not in self._reaches and self.saved_count > 0
        self.reads = functools.cache(compiled.saved_tensors_read)
        self.is_single = len(self.groups) == 1
        self.shares = [_Share(mask_of(self.tangents), self.differentiable, list(range(self.saved_count)))]
        if not self.is_single:
            self.shares = self._divide(compiled, histories)
        self._shares_of = [self._nearest_shares(group) for group in self.groups]
        self._parents = union(group.parents for group in self.groups)

    def _divide(self, compiled: Compiled, histories: Histories) -> list[_Share]:
        shares: dict[int, _Share] = {}
        for n, users in histories.users.items():
            shares.setdefault(users, _Share(users)).inputs.append(n)
        with_inputs = list(shares)
        reads = {result: self.reads(bytes(n == result for n in self.tangents)) for result in self.tangents}
        descendants = {
            mask_of([n, *(r for g in self.groups if g.ancestors >> n & 1 for r in g.results if r in reads)])
            for n in reads
        }
        candidates = sorted(histories.sharers | descendants)
        for n in range(self.saved_count):
            # The compiler may save one tensor for histories that eager keeps apart. Each must then hold it.
            readers = mask_of(result for result in reads if reads[result][n])
            while readers:
                users = max(candidates, key=lambda mask: ((mask & readers).bit_count(), -mask.bit_count()))
                shares.setdefault(users, _Share(users)).saved.append(n)
                readers &= ~users
        for share in shares.values():
            if not share.inputs:
                share.leads_to = next((k for k, mask in enumerate(with_inputs) if not share.users & ~mask), 0)
        return list(shares.values())

    def _nearest_shares(self, group: Group) -> list[int]:
        """Those that it does not reach through another result. A node needs at least one edge."""
        results = mask_of(group.results)
        reached = [k for k, share in enumerate(self.shares) if share.users & results]
        return [k for k in reached if not self.shares[k].users & group.ancestors] if reached else [0]

    def spent_by(self, wanted: int) -> int:
        """The inputs that can have no more gradients in eager, once a pass has freed its way to these."""
        return wanted | union(reach for reach in self._reaches if reach & wanted)

    def flags(self, inputs: int) -> bytes:
        return bytes(inputs >> n & 1 for n in self.differentiable)

    def is_split_by(self, results: int) -> bool:
        """Whether the compiled pass would be wrong for just these results. `Histories` says when it is."""
        if any(results & first and not results & second for first, second in self._needs):
            return True
        return any(len({bool(users & results) for users in fork}) > 1 for fork in self._forks)

    def apply(self, front_end: FrontEnd, inputs: list[Any], symbols: list[Any]) -> list[Any]:
        """The outputs of the plan, and then the views. Grad mode must be on."""
        held = self._holder.before(inputs) if self._holder else None
        autograd.set_grad_enabled(False)
        try:
            outputs = made_distinct(front_end.forward(inputs, symbols), self.output_count)
        finally:
            autograd.set_grad_enabled(True)
        end = self.output_count + self.saved_count
        results, saved = outputs[: self.output_count], outputs[self.output_count : end]
        if self._leaves:
            inputs = inputs + [results[n].requires_grad_() for n in self._leaves]
        if self._holder and held:
            self._holder.after(held, saved)
        for n in self.operators.unchecked:  # With a version of its own, it may be written to meanwhile.
            saved = [tensor.data if tensor is inputs[n] else tensor for tensor in saved]
        call = _Call(self, front_end, symbols, outputs[end:], held)
        if self.is_single:
            made = _apply_call((call, results, saved), *[inputs[n] for n in self.differentiable])
            for n, result in zip(self.tangents, made, strict=True):
                results[n] = result
        else:
            results = self._connect(call, inputs, results, saved)
        for n in self.operators.self_saving:
            call.self_saving[n] = weakref.ref(results[n]), weakref.ref(results[n].grad_fn)
        return results

    def _connect(self, call: "_Call", inputs: list[Any], outputs: list[Any], saved: list[Any]) -> list[Any]:
        tokens: list[Tensor] = []
        for k, share in enumerate(self.shares):
            edges = [inputs[n] for n in share.inputs] if share.leads_to is None else [tokens[share.leads_to]]
            tokens.append(_apply_inputs((call, k, saved), *edges))
        results = dict(enumerate(outputs))
        watches: dict[int, _Watch] = {}
        for group, shares in zip(self.groups, self._shares_of, strict=True):
            parents = list(members(group.parents))
            if group.geometry:
                base = results[parents[0]] if parents else inputs[next(members(group.inputs))]
                sizes, strides, offset = group.geometry(call.symbols)
                made = [base.as_strided(sizes, strides, base.storage_offset() + offset)]
            else:
                kept = [watches[n] for n in members(group.ancestors)]
                edges = [results[n] for n in parents] + [tokens[k] for k in shares]
                made = _CompiledResults.apply((call, group, outputs, kept), *edges)
            for n, result in zip(group.results, made, strict=True):
                results[n] = result
                if self._parents >> n & 1:
                    watches[n] = _Watch(result, is_view=bool(group.geometry))
        call.watches = {n: weakref.ref(watch) for n, watch in watches.items()}
        return [results[n] for n in range(len(results))]


class _Watch:
    """Tells whether anything looks at the gradient of a result that others were computed from."""

    def __init__(self, result: Tensor, *, is_view: bool) -> None:
        self.history, self._edge = History(result), autograd.edge_of(result)
        # The node of a view is PyTorch's, so only the tensor can tell of its hooks.
        self._result = (lambda: result) if is_view else weakref.ref(result)

    def is_observed(self, wanted: set[engine.Edge]) -> bool:
        if getattr(self._edge[0], "has_hooks", False) or (wanted and engine.edge(*self._edge) in wanted):
            return True
        return (result := self._result()) is not None and autograd.has_hooks(result)


@dataclass
class _Pass:
    """One run of autograd's engine over the nodes of a call."""

    awaited: int = 0  # The results whose nodes have yet to run.
    need: str | None = None  # Why eager does the work, if it does.
    has_hooks: bool = False  # On any of those nodes.
    tangents: dict[int, Tensor] = field(default_factory=dict)  # Those put aside for a compiled pass,
    eager_tangents: dict[int, Tensor] = field(default_factory=dict)  # and for the rerun.
    finished: int = 0  # The inputs whose gradients the rerun has given.
    gradients: dict[int, Tensor] = field(default_factory=dict)  # Those that no input node has taken yet.
    unpacked: dict[int, Sequence[Any]] = field(default_factory=dict)  # A checkpoint unpacks only once.
    rerun: Rerun | None = None
    lock: Any = field(default_factory=threading.RLock)  # The engine has a thread for each device.

    def add(self, gradients: dict[int, Tensor]) -> None:
        for n, gradient in gradients.items():
            self.gradients[n] = self.gradients[n] + gradient if n in self.gradients else gradient


class _Call:
    """What the nodes of one call share. It holds them weakly, since they hold it."""

    def __init__(
        self, bridge: Bridge, front_end: FrontEnd, symbols: list[Any], sizes: list[Any], held: Held | None
    ) -> None:
        self.bridge, self.front_end, self.symbols, self.sizes, self.held = (
            bridge,
            front_end,
            symbols,
            sizes,
            held,
        )
        self.input_nodes: list[Callable[[], Any]] = []
        self.result_nodes: list[Callable[[], Any]] = []
        self.watches: dict[int, Callable[[], _Watch | None]] = {}
        self.self_saving: dict[
            int, tuple[Callable[[], Any], Callable[[], Any]]
        ] = {}  # A result and its node.
        self._released: set[int] = set()  # Of the input nodes.
        self._spent = 0  # Of the inputs.
        self._spared: dict[int, tuple[Tensor, int]] = {}  # Saved tensors for the others, and their versions.
        self._passes: dict[int, _Pass] = {}

    def current_pass(self) -> _Pass:
        number = engine.current_pass()
        if number not in self._passes:
            nodes = filter(None, (held() for held in self.result_nodes))
            running = [node for node in nodes if node is engine.running_node() or engine.will_run(node)]
            groups, has_hooks = (
                [node.group for node in running],
                any(hasattr(x, "has_hooks") for x in running),
            )
            awaited, observed = mask_of(n for group in groups for n in group.results), self._observed()
            need = OBSERVED if any(group.ancestors & observed for group in groups) else None
            self._passes.setdefault(number, _Pass(awaited, need, has_hooks))
            engine.after_pass(functools.partial(self._passes.pop, number, None))
        return self._passes[number]

    def _observed(self) -> int:
        watches = {n: watch for n, held in self.watches.items() if (watch := held())}
        passes = engine.backward_passes() if watches else []
        wanted = {edge for found in passes for edge in found.wanted}
        # A pass that was started from C++ may want any of them.
        return mask_of(n for n, watch in watches.items() if not passes or watch.is_observed(wanted))

    def _saved(self, state: _Pass, results: int) -> dict[int, Any]:
        """The saved tensors that these results need. Autograd raises if one is freed or overwritten."""
        saved: dict[int, Any] = {}
        for k, share in enumerate(self.bridge.shares):
            if share.saved and share.users & results:
                if k not in state.unpacked:
                    state.unpacked[k] = self.input_nodes[k]().saved_tensors
                saved.update(zip(share.saved, state.unpacked[k], strict=True))
        return saved

    def saved_for_program(self, state: _Pass, results: int) -> tuple[dict[int, Any], bytes]:
        """The saved tensors, and the `wanted` of the backward program that they suffice for.

        A pass for only some inputs neither checks nor frees what eager would keep for the others.
        """
        bridge = self.bridge
        try:
            saved, flags = self._saved(state, results), b""
        except RuntimeError:
            saved = {n: x for n, (x, version) in self._spared.items() if version_of(x) == version}
            for share, node in zip(bridge.shares, self.input_nodes, strict=True):
                if share.users & results:
                    found = zip(share.saved, autograd.unpack_each(node()), strict=False)
                    saved |= {n: tensor for n, tensor in found if tensor is not None}
            flags = bridge.flags(self._wanted(results))
            reads = bridge.reads(bytes(results >> n & 1 for n in bridge.tangents), flags)
            if all(flags) or any(is_read and n not in saved for n, is_read in enumerate(reads)):
                raise
        if bridge.is_separable and not engine.keeps_graph():
            self._spare(saved, results)
        return saved, flags

    def _wanted(self, results: int) -> int:
        """The inputs whose gradients this pass needs from these results."""
        wanted = 0
        for share, held in zip(self.bridge.shares, self.input_nodes, strict=True):
            if share.inputs and share.users & results:
                edges = zip(share.inputs, held().next_functions, strict=True)
                wanted |= mask_of(n for n, (node, _) in edges if engine.wants_gradient(node))
        return wanted

    def _spare(self, saved: dict[int, Any], results: int) -> None:
        bridge = self.bridge
        self._spent |= bridge.spent_by(self._wanted(results))
        reached = mask_of(n for share in bridge.shares if share.users & results for n in share.inputs)
        self._spared = {}
        if left := reached & ~self._spent:
            reads = bridge.reads(bytes([1] * len(bridge.tangents)), bridge.flags(left))
            self._spared = {n: (x.detach(), version_of(x)) for n, x in saved.items() if reads[n]}

    def release(self, k: int) -> None:
        if engine.release_saved_tensors(self.input_nodes[k]()) and self.bridge.runs_once:
            self._released.add(k)
            if len(self._released) == len(self.input_nodes):
                self.held = None

    def run_compiled(self, state: _Pass) -> None:
        """For the tangents that have been put aside."""
        bridge, results = self.bridge, mask_of(state.tangents)
        if bridge.is_split_by(results):
            rerun = self._checked_rerun(state, None, results, SPLIT)
            state.add(rerun.of_inputs(bridge.differentiable, state.tangents))
            state.tangents.clear()
            return
        saved, wanted = self.saved_for_program(state, results)
        present = bytes(n in state.tangents for n in bridge.tangents)
        inputs = [*self.sizes, *map(saved.get, range(bridge.saved_count))]
        inputs += [state.tangents.pop(n, None) for n in bridge.tangents]
        del saved
        reached = [k for k, share in enumerate(bridge.shares) if share.users & results]
        for k in reached:  # The program frees each tensor after its last use, if nothing else holds it.
            if not bridge.shares[k].users & state.awaited and engine.will_run(self.input_nodes[k]()):
                state.unpacked.pop(k, None)
                self.release(k)
        gradients = dict(
            zip(bridge.differentiable, self.front_end.backward(present, wanted, inputs), strict=True)
        )
        shared = (n for k in reached for n in bridge.shares[k].inputs)
        state.add({n: gradients[n] for n in shared if gradients[n] is not None})

    def give_to_eager(self, state: _Pass, group: Group, tangents: dict[int, Tensor], need: str) -> None:
        state.rerun = self._checked_rerun(state, group, mask_of(tangents), need)
        state.eager_tangents |= tangents

    def eager_parents(self, state: _Pass, group: Group) -> list[Any]:
        """The gradients of the group's parents. Each gets the whole of its own from its last child."""
        if not state.rerun:
            return []
        groups = self.bridge.groups
        ready = group.parents & ~union(g.parents for g in groups if state.awaited & mask_of(g.results))
        children = {n for g in groups if g.parents & ready for n in g.results}
        tangents = {n: tangent for n, tangent in state.eager_tangents.items() if n in children}
        return [*map(state.rerun.of_results([*members(ready)], tangents).get, members(group.parents))]

    def eager_inputs(self, state: _Pass) -> None:
        """Takes the gradients of the inputs for which no more tangents will come."""
        if state.rerun:
            groups = self.bridge.groups
            given = mask_of(state.eager_tangents)
            ready = union(g.inputs for g in groups if given & mask_of(g.results)) & ~state.finished
            ready &= ~union(g.inputs for g in groups if state.awaited & mask_of(g.results))
            state.finished |= ready
            state.add(state.rerun.of_inputs([*members(ready)], state.eager_tangents))

    def _checked_rerun(self, state: _Pass, group: Group | None, results: int, need: str) -> Rerun:
        """With no group, it is a graph of its own, which does not end at the results on the way."""
        saved = self._saved(state, results)
        operators = self.bridge.operators
        try:
            if obstacle := operators.obstacle or (
                torch.is_grad_enabled() and operators.obstacle_to_second_derivative
            ):
                raise CannotRerunError(obstacle)
            if group:
                rerun = state.rerun or self._rerun(saved, self._histories(), need)
                rerun.check_ends(group)
            else:
                rerun = self._rerun(saved, {}, need)
            rerun.check(saved)
        except CannotRerunError as error:
            raise self.front_end.rerun_error(need, str(error)) from None
        return rerun

    def _rerun(self, saved: dict[int, Any], histories: dict[int, History], need: str) -> Rerun:
        bridge = self.bridge
        if not self.held:
            raise CannotRerunError("has had its inputs freed by an earlier backward pass")

        def run_plan(inputs: list[Any]) -> list[Any]:
            if (outputs := self.front_end.forward_again(inputs, self.symbols.copy())) is None:
                raise CannotRerunError("has had an input changed since it was called")
            return outputs[bridge.output_count :]

        self.front_end.note_rerun(need)
        tensors = list(map(saved.get, range(bridge.saved_count)))
        rerun = Rerun(bridge.operators, self.held, self.symbols, tensors, run_plan)
        rerun.build(bridge.differentiable, histories)
        return rerun

    def _histories(self) -> dict[int, History]:
        """Those of the results whose gradients something may look at."""
        histories = {n: watch.history for n, held in self.watches.items() if (watch := held())}
        for n, (held_result, held_node) in self.self_saving.items() if torch.is_grad_enabled() else ():
            result, node = held_result(), held_node()
            if n not in histories and result is not None and result.grad_fn is node:
                histories[n] = History(result)
            elif n not in histories and getattr(node, "has_hooks", False):
                raise CannotRerunError("has a hook on a result that has been freed or overwritten")
        return histories


SECOND_DERIVATIVE = "is differentiated twice"
OBSERVED = "is asked for the gradient of one result with respect to another"
SPLIT = "gets gradients for only some of the results that share a formula"


def _need_for_eager(tangents: dict[int, Tensor]) -> str | None:
    if torch.is_grad_enabled() or engine.is_forward_mode_on():
        return SECOND_DERIVATIVE
    if not all(map(autograd.is_ordinary_tangent, tangents.values())):
        return "gets a gradient that is batched, or is no ordinary tensor"
    return None


def _present(results: Sequence[int], gradients: Sequence[Tensor | None]) -> dict[int, Tensor]:
    return {n: gradient for n, gradient in zip(results, gradients, strict=True) if gradient is not None}


class _CompiledCall(torch.autograd.Function):
    """Both layers in one node."""

    @staticmethod
    def forward(ctx: Any, given: tuple[_Call, list[Any], list[Any]], *_inputs: Tensor) -> Any:
        ctx.call, results, saved = given
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(ctx.call.bridge.groups[0].takes_zeros)
        return tuple([results[n] for n in ctx.call.bridge.tangents])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        call: _Call = ctx.call
        bridge = call.bridge
        if not (tangents := _present(bridge.tangents, gradients)):
            return (None,) * (1 + len(bridge.differentiable))
        is_split = bridge.may_split and bridge.is_split_by(mask_of(tangents))
        if need := _need_for_eager(tangents) or (SPLIT if is_split else None):
            call.input_nodes, state = [weakref.ref(ctx)], _Pass()
            call.give_to_eager(state, bridge.groups[0], tangents, need)
            call.eager_inputs(state)
            call.release(0)
            return None, *map(state.gradients.get, bridge.differentiable)
        present = bytes([gradient is not None for gradient in gradients])
        saved: Iterable[Any] | None = None
        wanted = b""
        if not bridge.is_separable:
            try:  # noqa: SIM105
                saved = ctx.saved_tensors if bridge.saved_count else ()
            except RuntimeError:
                pass  # This pass may not need the one that is overwritten.
        if saved is None:
            call.input_nodes = [weakref.ref(ctx)]
            found, wanted = call.saved_for_program(_Pass(), mask_of(tangents))
            saved = [found.pop(n, None) for n in range(bridge.saved_count)]
        inputs = [*call.sizes, *saved, *gradients]
        del gradients, tangents, saved
        if engine.release_saved_tensors(ctx) and bridge.runs_once:
            call.held = None
        return None, *call.front_end.backward(present, wanted, inputs)


class _CompiledInputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: tuple[_Call, int, list[Any]], *inputs: Tensor) -> Any:
        ctx.call, ctx.number, saved = given
        ctx.call.input_nodes.append(weakref.ref(ctx))
        ctx.save_for_backward(*[saved[n] for n in ctx.call.bridge.shares[ctx.number].saved])
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=inputs[0].device)

    @staticmethod
    def backward(ctx: Any, _token: None) -> Any:
        call: _Call = ctx.call
        share, state = call.bridge.shares[ctx.number], call.current_pass()
        with state.lock:
            call.eager_inputs(state)
            if share.users & mask_of(state.tangents):
                call.run_compiled(state)
            state.unpacked.pop(ctx.number, None)
            call.release(ctx.number)
            return None, *([state.gradients.pop(n, None) for n in share.inputs] or [None])


class _CompiledResults(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: tuple[_Call, Group, list[Any], list[_Watch]], *_edges: Tensor) -> Any:
        ctx.call, ctx.group, outputs, ctx.watches = given
        ctx.call.result_nodes.append(weakref.ref(ctx))
        ctx.set_materialize_grads(ctx.group.takes_zeros)
        return tuple([outputs[n] for n in ctx.group.results])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        call: _Call = ctx.call
        group: Group = ctx.group
        state = call.current_pass()
        with state.lock:
            state.awaited &= ~mask_of(group.results)
            tangents = _present(group.results, gradients)
            if state.awaited and state.has_hooks:  # That of a later result may write to these.
                tangents = {n: tangent.clone() for n, tangent in tangents.items()}
            state.need = _need_for_eager(tangents) or state.need
            if tangents and state.need:
                call.give_to_eager(state, group, tangents, state.need)
            else:
                state.tangents |= tangents
            parents = call.eager_parents(state, group)
        return None, *parents, *[None] * (len(ctx.needs_input_grad) - 1 - len(parents))


_apply_call, _apply_inputs = map(autograd.direct_apply, (_CompiledCall, _CompiledInputs))


def _noting_hooks(register: Callable[..., Any]) -> Callable[..., Any]:
    def register_and_note(node: Any, hook: Any) -> Any:
        node.has_hooks = True
        return register(node, hook)

    return register_and_note


# A hook outlives the tensor that it was put on, so the node must take note of it.
for _kind in map(autograd.node_class, (_CompiledCall, _CompiledResults)):
    for _name in autograd.HOOK_REGISTRARS:
        setattr(_kind, _name, _noting_hooks(getattr(_kind, _name)))
