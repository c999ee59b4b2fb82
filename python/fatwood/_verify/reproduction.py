"""Writes a script of the fewest operators that still differ from eager, with their inputs."""

import operator
import runpy
import shutil
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from fatwood import _pytorch
from fatwood._options import Options
from fatwood._verify.reference import Reference

MOST_OPERATORS = 64

SCRIPT = """\
from math import inf, nan
from pathlib import Path

import torch
from torch import device

import fatwood


def function({parameters}):
{body}


def inputs():
    return torch.load(Path(__file__).with_name("inputs.pt"), weights_only=True)


compiled = fatwood.compile(function, fallback={fallback})
compiled(*inputs())  # A first call is only a recording.
torch.testing.assert_close(compiled(*inputs()), function(*inputs()), equal_nan=True)
"""


def _is_printable(node: Node) -> bool:
    is_operator = (
        node.op == "call_function" and _pytorch.describe_operator(node.target).parameters is not None
    )
    return (is_operator or node.target is operator.getitem) and not node.meta.get("is_window")


def _last_ancestors(calls: Sequence[Node], count: int) -> list[Node]:
    chosen: list[Node] = []
    wanted = {calls[-1]}
    for node in reversed(calls):
        is_needed = len(chosen) < count or isinstance(node.meta.get("val"), list | tuple)
        if (
            node in wanted
            and is_needed
            and _is_printable(node)
            and not isinstance(node.meta.get("val"), torch.SymInt)
        ):
            chosen.append(node)
            wanted.update(node.all_input_nodes)
    return chosen[::-1]


def _write(folder: Path, chosen: list[Node], known: dict[Node, Any], options: Options) -> Path:
    tensors = {node: value for node, value in known.items() if isinstance(value, torch.Tensor)}
    names = {node: repr(value) for node, value in known.items() if node not in tensors}
    names |= {node: f"x{n}" for n, node in enumerate(tensors)} | {
        node: f"y{n}" for n, node in enumerate(chosen)
    }

    def text(value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(text, value))}]"
        return names[value] if isinstance(value, Node) else repr(value)

    lines = []
    for node in chosen:
        arguments = [*map(text, node.args), *(f"{key}={text(value)}" for key, value in node.kwargs.items())]
        call = (
            "{}[{}]".format(*arguments)
            if node.target is operator.getitem
            else f"torch.ops.{node.target}({', '.join(arguments)})"
        )
        lines.append(f"    {names[node]} = {call}")
    body = "\n".join([*lines, f"    return {names[chosen[-1]]}"])
    torch.save([tensor.detach() for tensor in tensors.values()], folder / "inputs.pt")
    script = folder / "reproduce.py"
    script.write_text(
        SCRIPT.format(
            parameters=", ".join(map(names.__getitem__, tensors)), body=body, fallback=options.fallback
        ),
        encoding="utf-8",
    )
    return script


def save(
    calls: Sequence[Node], run: Callable[[Sequence[Node], Sequence[Node]], Reference], options: Options
) -> Path | None:
    """For the last of the calls. None if it differs only among many others, or with symbolic sizes."""
    folder = Path(tempfile.mkdtemp(prefix="fatwood-"))
    count = 1
    while count <= MOST_OPERATORS and (chosen := _last_ancestors(calls, count)):
        needed = list(
            dict.fromkeys(
                operand for node in chosen for operand in node.all_input_nodes if operand not in chosen
            )
        )
        reference = run(calls[:-1], needed)
        script = _write(folder, chosen, {node: reference.value_of(node) for node in needed}, options)
        try:
            with ThreadPoolExecutor(1) as thread:  # It has none of the caller's modes.
                thread.submit(runpy.run_path, str(script)).result()
        except AssertionError:
            return script
        except Exception:  # An operand has no text.
            break
        count *= 2
    shutil.rmtree(folder)
    return None
