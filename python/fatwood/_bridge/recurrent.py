"""LSTM, GRU and RNN, written with one operator for the loop over time.

PyTorch either unrolls that loop, which fixes the length, or hands the whole stack of layers to a library.
Here only the product with the previous state is in the loop. The product with the inputs, the gradients of
the weights and the derivatives of the gates are ordinary operators over all steps at once.

Compiled, the two operators are the routines of src/graph/routines/recur.c and recur_gradient.c, which say
what they mean.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fatwood._bridge.encoding import is_plain
from fatwood._pytorch import eager
from fatwood._pytorch.values import flatten, hinted

GATES = {"tanh": 1, "relu": 1, "gru": 3, "lstm": 4}
OPERATORS = {"rnn_tanh": "tanh", "rnn_relu": "relu", "gru": "gru", "lstm": "lstm"}
# For each function and each operator, its cell.
CELLS = {
    function: cell
    for name, cell in OPERATORS.items()
    for function in (getattr(torch, name), getattr(torch.ops.aten, name).input)
}
DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_library = torch.library.Library("fatwood", "FRAGMENT")


def _gates(cell: str, inputs: Tensor, products: Tensor) -> list[Tensor]:
    """After their activations. The last two dimensions of each operand are the gates and the units."""
    x, p = inputs.unbind(-2), products.unbind(-2)
    if cell == "lstm":
        return [(x[n] + p[n]).tanh() if n == 2 else (x[n] + p[n]).sigmoid() for n in range(4)]
    if cell == "gru":
        reset = (x[0] + p[0]).sigmoid()
        return [reset, (x[1] + p[1]).sigmoid(), (x[2] + reset * p[2]).tanh()]
    return [getattr(torch, cell)(x[0] + p[0])]


def _recur(inputs: Tensor, weights: Tensor, bias: Tensor, initial: Tensor, cell: str) -> Tensor:
    states = [initial]
    for x in inputs:
        parts = states[-1].unbind(1)
        gates = _gates(cell, x, torch.addmm(bias, parts[0], weights.t()).view(x.shape))
        if cell == "lstm":
            memory = gates[1] * parts[1] + gates[0] * gates[2]
            gates = [gates[3] * memory.tanh(), memory]
        elif cell == "gru":
            gates = [gates[2] + gates[1] * (parts[0] - gates[2])]
        states.append(torch.stack(gates, 1))
    return torch.stack(states)


def _of_gates(gradient: Tensor, factors: Tensor) -> Tensor:
    """Their gradient, from that of the states which they have made."""
    count = factors.shape[-2] - gradient.shape[-2]
    parts = [gradient.select(-2, 0 if n == count - 1 else -1) * factors.select(-2, n) for n in range(count)]
    return torch.stack(parts, -2)


def _recur_gradient(gradients: Tensor, factors: Tensor, weights: Tensor) -> Tensor:
    states, parts = [], list(gradients[-1].unbind(1))
    for given, step in zip(gradients.unbind()[-2::-1], factors.unbind()[::-1], strict=True):
        if len(parts) == 2:
            parts[1] = parts[1] + step[:, -1] * parts[0]
        states.append(state := torch.stack(parts, 1))
        parts = list(given.unbind(1))
        parts[0] = parts[0] + _of_gates(state, step).flatten(1) @ weights
        parts[-1] = parts[-1] + step[:, -len(parts)] * state[:, -1]
    return torch.stack([torch.stack(parts, 1), *reversed(states)])


def _define(schema: str, function: Any, shape_of: Any) -> Any:
    """Where autograd follows the operator itself, as for a second derivative, it follows the Python."""
    name = _library.define(schema)
    operator = getattr(torch.ops.fatwood, name).default

    def under_autograd(*args: Any) -> Any:
        if _needs_gradient(args):
            return function(*args)
        with eager.below_autograd():
            return operator(*args)

    _library.impl(name, function, "CompositeExplicitAutograd")
    _library.impl(name, under_autograd, "Autograd")
    _library.impl(name, lambda *args: args[0].new_empty(shape_of(*args)), "Meta")
    return operator


def _needs_gradient(args: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in args)


recur = _define(
    "recur(Tensor inputs, Tensor weights, Tensor bias, Tensor initial, str cell) -> Tensor",
    _recur,
    lambda inputs, _weights, _bias, initial, _cell: (inputs.shape[0] + 1, *initial.shape),
)
recur_gradient = _define(
    "recur_gradient(Tensor gradients, Tensor factors, Tensor weights) -> Tensor",
    _recur_gradient,
    lambda gradients, *_: gradients.shape,
)


def _derivatives(
    cell: str, inputs: Tensor, products: Tensor, earlier: Tensor, later: Tensor
) -> tuple[list[Tensor], Tensor | None]:
    """The factors of `recur_gradient`, and that of the last gate's input if it differs from its product's."""
    if cell == "lstm":
        admit, keep, fresh, show = _gates(cell, inputs, products)
        shown = later[:, :, 1].tanh()
        gates = [
            fresh * admit * (1 - admit),
            earlier[:, :, 1] * keep * (1 - keep),
            admit * (1 - fresh * fresh),
        ]
        return [*gates, shown * show * (1 - show), keep, show * (1 - shown * shown)], None
    if cell == "gru":
        reset, keep, fresh = _gates(cell, inputs, products)
        slope = (1 - keep) * (1 - fresh * fresh)
        of_reset = slope * products[:, :, 2] * reset * (1 - reset)
        return [of_reset, (earlier[:, :, 0] - fresh) * keep * (1 - keep), slope * reset, keep], slope
    h = later[:, :, 0]
    return [1 - h * h if cell == "tanh" else (~(h <= 0)).to(h.dtype), torch.zeros_like(h)], None


class _Recur(torch.autograd.Function):
    """It keeps no gates. One large matmul gives them again, since every state is known by then."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        states = recur(*args)
        ctx.cell = args[-1]
        ctx.save_for_backward(*args[:3], states)
        return states

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Any:
        inputs, weights, bias, states = ctx.saved_tensors
        with eager.without_autocast():
            rows = states[:-1, :, 0].flatten(0, 1)
            products = torch.addmm(bias, rows, weights.t()).view(inputs.shape)
            parts, slope = _derivatives(ctx.cell, inputs, products, states[:-1], states[1:])
            factors = torch.stack(parts, 2)
            gradients = recur_gradient(given[0], factors, weights)
            of_inputs = of_products = _of_gates(gradients[1:], factors)
            if slope is not None:
                of_inputs = torch.cat([of_products[:, :, :-1], gradients[1:] * slope[:, :, None]], 2)
            flat = of_products.view(rows.shape[0], weights.shape[0])
            wanted = ctx.needs_input_grad
            of_weights, of_bias = flat.t().mm(rows) if wanted[1] else None, flat.sum(0) if wanted[2] else None
        return (
            of_inputs if wanted[0] else None,
            of_weights,
            of_bias,
            gradients[0] if wanted[3] else None,
            None,
        )


def stays_whole(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether it is a valid call of a recurrent layer with no packed sequence, projection or autocast."""
    if kwargs or len(args) != 9 or not isinstance(args[2], list | tuple):
        return False
    if eager.is_in_a_checkpoint():  # It may recompute PyTorch's own form, which saves other tensors.
        return False
    x, hidden, weights, has_biases, layer_count, _, _, is_bidirectional, is_batch_first = args
    states, count = flatten(hidden), layer_count * (1 + is_bidirectional)
    if not all(is_plain(t) and (t.dtype, t.device) == (x.dtype, x.device) for t in (x, *states, *weights)):
        return False
    if (
        x.dtype not in DTYPES
        or x.dim() != 3
        or not hinted(x.numel())
        or torch.is_autocast_enabled(x.device.type)
    ):
        return False
    units = hinted(states[0].shape[-1])
    width = GATES[CELLS[function]] * units
    shapes = [(count, hinted(x.shape[not is_batch_first]), units)] * (1 + (CELLS[function] == "lstm"))
    for n in range(count):
        depth = hinted(x.shape[2]) if n <= is_bidirectional else units * (1 + is_bidirectional)
        shapes += [(width, depth), (width, units), *[(width,)] * (2 * has_biases)]
    return bool(width) and shapes == [tuple(map(hinted, t.shape)) for t in (*states, *weights)]


def _direction(cell: str, x: Tensor, initial: Tensor, weights: list[Tensor]) -> Tensor:
    """The states of one layer in one direction. The loop is in float32, whatever the type."""
    of_inputs, of_state, *biases = weights
    rows = x.flatten(0, 1)
    inputs = torch.addmm(biases[0], rows, of_inputs.t()) if biases else rows.mm(of_inputs.t())
    inputs = inputs.view(*x.shape[:2], GATES[cell], of_state.shape[1])
    bias = biases[1] if biases else of_state.new_zeros(of_state.shape[0])
    initial = initial.expand(x.shape[1], -1, -1)  # This notes that the two batches are equal.
    args = [tensor.float() for tensor in (inputs, of_state, bias, initial)]
    states: Tensor = (_Recur.apply if _needs_gradient(args) else recur)(*args, cell)
    return states.to(x.dtype)


def run(function: Any, args: Any) -> tuple[Tensor, ...]:
    """What that function gives, for a call that `stays_whole`."""
    x, hidden, weights, has_biases, layer_count, dropout, trains, is_bidirectional, is_batch_first = args
    x, each = x.transpose(0, 1) if is_batch_first else x, 2 + 2 * has_biases
    finals: list[Tensor] = []
    for layer in range(layer_count):
        x, outputs = torch.dropout(x, dropout, trains) if layer else x, []
        for is_reversed in range(1 + is_bidirectional):
            n = len(finals)
            initial = torch.stack([part[n] for part in flatten(hidden)], 1)
            own = list(weights[n * each : (n + 1) * each])
            states = _direction(CELLS[function], x.flip(0) if is_reversed else x, initial, own)
            outputs.append(states[1:, :, 0].flip(0) if is_reversed else states[1:, :, 0])
            finals.append(states[-1])
        x = torch.cat(outputs, 2)
    parts = (torch.stack([final[:, n] for final in finals]) for n in range(len(flatten(hidden))))
    return x.transpose(0, 1) if is_batch_first else x, *parts


class Whole(TorchFunctionMode):
    """Within it, recurrent layers are written in this way."""

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in CELLS and stays_whole(func, args, kwargs or {}):
            return run(func, args)
        return func(*args, **(kwargs or {}))
