"""Writes a model to a file: its graph, what its tensors are for, and their data."""

import functools
import os
import re
from typing import Any, NamedTuple

import sympy
import torch

from fatwood import _core, _pytorch
from fatwood._bridge import recurrent
from fatwood._bridge.encoding import Size
from fatwood._bridge.sizes import UnknownSizeError
from fatwood._bridge.tracer import Tracer
from fatwood._core import DATA_ALIGNMENT, Role
from fatwood._options import Options
from fatwood._pytorch import exported
from fatwood._run.compiler import decompositions


class Entry(NamedTuple):
    """What an input of the graph is for, and where its first element is in the data, if it is there."""

    kind: Role
    name: str
    offset: int | None


class Condition(NamedTuple):
    margin: Size  # The sizes of the inputs must not make it negative.
    text: str


class Blob(NamedTuple):
    address: int
    length: int


class Data:
    """The memory of the weights. Tensors that overlap, as tied ones do, share their place in the file."""

    def __init__(self, weights: list[torch.Tensor]) -> None:
        self.blobs: list[torch.Tensor] = []
        self._offsets: dict[int, int] = {}
        spans: list[list[Any]] = []
        for weight in sorted(weights, key=lambda weight: (str(weight.device), weight.data_ptr())):
            start = weight.storage_offset() * weight.itemsize
            if (
                spans
                and _pytorch.storage_identity(spans[-1][2]) == _pytorch.storage_identity(weight)
                and start < spans[-1][1]
            ):
                spans[-1][1] = max(spans[-1][1], start + weight.nbytes)
                spans[-1].append(weight)
            else:
                spans.append([start, start + weight.nbytes, weight])
        offset = 0
        for start, end, *members in spans:
            for weight in members:
                self._offsets[id(weight)] = offset + weight.storage_offset() * weight.itemsize - start
            whole = torch.empty(0, dtype=torch.uint8, device=members[0].device).set_(
                members[0].untyped_storage()
            )
            self.blobs.append(whole[start:end].cpu())
            offset += (end - start + DATA_ALIGNMENT - 1) // DATA_ALIGNMENT * DATA_ALIGNMENT

    def offset_of(self, weight: torch.Tensor) -> int:
        return self._offsets[id(weight)]


def _as_traced(weight: torch.Tensor, example: torch.Tensor) -> torch.Tensor:
    if weight.stride() == example.stride():
        return weight
    return torch.empty_strided(example.shape, example.stride(), dtype=weight.dtype).copy_(weight)


def _roles(program: exported.FlatProgram, tracer: Tracer) -> tuple[list[Entry], Data]:
    placeholders = [node for node in program.module.graph.nodes if node.op == "placeholder"]
    examples = [node.meta["val"] for node in placeholders[len(program.symbols) :]]
    entries: list[tuple[Role, str, torch.Tensor | None]] = []
    for n, (name, weight, example) in enumerate(zip(program.names, program.weights, examples, strict=True)):
        if weight is None:
            entries.append((Role.INPUT, name, None))
        elif n not in program.written:
            entries.append((Role.WEIGHT, name, _as_traced(weight, example)))
        else:
            storage = _pytorch.storage_identity(weight)
            for other, tensor in zip(program.names, program.weights, strict=True):
                if other != name and tensor is not None and _pytorch.storage_identity(tensor) == storage:
                    raise _core.UnsupportedError(f"{name} is written to, and shares its memory with {other}")
            is_zero = not weight.contiguous().view(-1).view(torch.uint8).any()
            entries.append((Role.STATE, name, None if is_zero else _as_traced(weight, example)))
    entries += [(Role.WEIGHT, "a constant", constant) for constant in tracer.constants]
    data = Data([tensor for _, _, tensor in entries if tensor is not None])
    return [
        Entry(kind, name, None if tensor is None else data.offset_of(tensor))
        for kind, name, tensor in entries
    ], data


def _margin(relation: Any) -> Any:
    """An integer expression that is negative just where the relation is false."""
    kind, parts = type(relation).__name__, relation.args
    if kind in ("And", "Or"):
        return (sympy.Min if kind == "And" else sympy.Max)(*map(_margin, parts), evaluate=False)
    if kind == "Not":
        return -1 - _margin(parts[0])
    if kind not in ("Equality", "Unequality") and not hasattr(relation, "gts"):
        raise UnknownSizeError(str(relation))
    if hasattr(relation, "gts"):
        return relation.gts - relation.lts - int(kind.startswith("Strict"))
    distance = sympy.Max(parts[0] - parts[1], parts[1] - parts[0], evaluate=False)
    return -distance if kind == "Equality" else distance - 1


def _condition(program: exported.FlatProgram, tracer: Tracer, relation: Any) -> Condition:
    numbers = {str(_pytorch.expression(symbol)): n for n, symbol in enumerate(program.symbols)}
    text = re.sub(
        r"\w+", lambda word: f"s{numbers[word[0]]}" if word[0] in numbers else word[0], str(relation)
    )
    return Condition(tracer.sizes.of_expression(_margin(relation)), text)


def options_for(precision: str | None) -> Options:
    if precision not in (None, "int8"):
        raise ValueError(f"the precision of an exported model must be None or 'int8', not {precision!r}")
    return Options(fallback=False, precision=precision)


def write_model(
    model: Any, args: Any, path: str | os.PathLike[str], kwargs: Any, dynamic_shapes: Any, options: Options
) -> None:
    write_program(flat_program(model, args, kwargs, dynamic_shapes), path, options)


def flat_program(model: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> exported.FlatProgram:
    with recurrent.Whole():
        return exported.flatten(exported.program_of(model, args, kwargs, dynamic_shapes), decompositions())


def write_program(program: exported.FlatProgram, path: str | os.PathLike[str], options: Options) -> None:
    encoded = os.fsencode(path)
    placeholders = [node for node in program.module.graph.nodes if node.op == "placeholder"]
    for n, node in enumerate(placeholders[len(program.symbols) :]):
        node.meta["constant"] = None if n in program.written else program.weights[n]
    try:
        tracer = Tracer(program.module, options, is_exported=True)
        conditions = list(map(functools.partial(_condition, program, tracer), program.relations))
    except UnknownSizeError as error:
        raise _core.UnsupportedError(f"the model cannot be exported, since {error} needs PyTorch") from error
    roles, data = _roles(program, tracer)
    _core.export(
        tracer.session,
        path=encoded,
        outputs=tracer.outputs,
        output_names=program.output_names,
        roles=roles,
        conditions=conditions,
        blobs=[Blob(blob.data_ptr(), blob.numel()) for blob in data.blobs],
    )
