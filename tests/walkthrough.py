"""Prints one small function at each stage of the compiler, as docs/architecture.md shows it. It needs no GPU.

A process opens each target once, with the environment of that moment, so this must run in one of its own.
"""

import argparse
import contextlib
import ctypes
import io
import json
import os
import re
import shutil
import subprocess
import tempfile
import types
from pathlib import Path
from unittest import mock

import torch

import fatwood
from fatwood import _core
from fatwood._bridge import encoding
from fatwood._options import Options
from fatwood._run import compiler, host

PAGE = Path(__file__).parents[1] / "docs/architecture.md"
OBJDUMP = "x86_64-linux-gnu-objdump"
STAGES = ("aten", "graph", "passes", "loops", "plan", "machine", "cuda")
BLOCK = re.compile(r"^(<!-- walkthrough (\w+) -->\n```\w*\n)(.*?)\n```", re.S | re.M)


def run_the_example():
    """That is the page's first block of Python."""
    exec(re.search(r"^```python\n(.*?)^```", PAGE.read_text(), re.S | re.M)[1], {"__name__": "example"})


def recorded_graph():
    """A copy of the graph that `fatwood.compile` hands to the compiler, which frees the original."""
    graph = torch.fx.Graph()

    def trace(module, *arguments):
        graph.output(graph.graph_copy(module.graph, {}))
        return tracer(module, *arguments)

    tracer = compiler.Tracer
    with mock.patch.object(compiler, "Tracer", trace):
        run_the_example()
    assert fatwood.stats().graphs == 1
    return graph


def calls_of(graph):
    lines = []
    for node in graph.nodes:
        if node.op != "output":
            arguments = ", ".join(map(str, node.args))
            value = "input" if node.op == "placeholder" else f"{node.target}({arguments})"
            lines.append(f"{node} = {value} : {list(node.meta['val'].shape)}")
    return "\n".join(lines)


def compiled_for(device, graph):
    """The program, and the parts of its dump by their headings, without the origin of each node."""
    with (
        mock.patch.dict(encoding.DEVICE_NUMBERS, {torch.device("cpu"): encoding.DEVICE_NUMBERS[device]}),
        mock.patch.dict(os.environ, FATWOOD_DUMP="1"),
        contextlib.redirect_stderr(io.StringIO()) as dump,
    ):
        program = compiler.compile_graph(types.SimpleNamespace(graph=graph), Options()).forward
    _, *parts = re.split(r"^# (\w+): .* ms\n", re.sub(r' from ".*', "", dump.getvalue()), flags=re.M)
    return program, dict(zip(parts[::2], map(str.rstrip, parts[1::2]), strict=True))


def disassembled(kernel):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(ctypes.string_at(kernel.address, kernel.bytes))
        flags = ["-D", "-b", "binary", "-m", "i386:x86-64", "-M", "intel", "--no-show-raw-insn"]
        listing = subprocess.check_output([OBJDUMP, *flags, file.name], text=True)
    return [
        (int(at, 16), " ".join(text.split())) for at, text in re.findall(r"^ +(\w+):\t(.*)", listing, re.M)
    ]


def inner_loop(instructions):
    """The loop that takes one vector at a turn: from the target of the second backward jump to that jump."""
    jumps = (
        (int(found[1], 16), at) for at, text in instructions if (found := re.fullmatch(r"j\w+ 0x(\w+)", text))
    )
    first, last = [(target, at) for target, at in jumps if target < at][1]
    return "\n".join(f"{at:x}: {text}" for at, text in instructions if first <= at <= last)


def dumps():
    """By stage. It leaves out those that this machine cannot make."""
    graph = recorded_graph()
    program, parts = compiled_for(torch.device("cpu"), graph)
    loops, workspace, steps = parts["plan"].partition("workspace:")
    found = {
        "aten": calls_of(graph),
        "graph": parts["select"],
        "loops": loops.rstrip(),
        "plan": workspace + steps,
    }
    if _core.instruction_set() == "avx2" and shutil.which(OBJDUMP):
        found["machine"] = inner_loop(disassembled(program.describe().kernels[0]))
    if host.nvrtc_path():
        program, parts = compiled_for(torch.device("cuda", 0), graph)
        found |= {"passes": parts["drop_dead_code"], "cuda": program.describe().kernels[0].code.strip()}
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=[*STAGES, "json", "update"], help="the last rewrites the page")
    stage = parser.parse_args().stage
    os.environ.update(FATWOOD_CUDA_OFFLINE="80", FATWOOD_DISABLE="", FATWOOD_CUDA_LIMIT="")
    os.environ["FATWOOD_CPU_ISA"] = "avx2" if os.uname().machine == "x86_64" else "neon"
    found = dumps()
    if stage == "update":
        PAGE.write_text(BLOCK.sub(lambda old: f"{old[1]}{found.get(old[2], old[3])}\n```", PAGE.read_text()))
    elif stage == "json":
        print(json.dumps(found))
    else:
        print(found.get(stage, "This needs NVRTC for CUDA's stages, and AVX2 and objdump for machine code."))


if __name__ == "__main__":
    main()
