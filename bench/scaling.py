#!/usr/bin/env python3
"""How Fatwood's own time and memory grow with a graph. Each measurement has a fresh process."""

import argparse
import re
import subprocess
import sys
import types
from pathlib import Path

import torch

import fatwood
from fatwood._options import Options
from fatwood._run.compiler import compile_graph

aten = torch.ops.aten
SIZES = (2_000, 20_000)


def layers(call, x, weight, number):
    hidden = call(aten.gelu.default, call(aten.mm.default, x, weight))
    return call(aten._softmax.default, call(aten.add.Tensor, hidden, x), 1, False)


def chain(call, x, _weight, number):
    """Every kernel differs, since every constant does."""
    return call(aten.tanh.default, call(aten.mul.Tensor, call(aten.t.default, x), 1 + number / 1e5))


def writes(call, x, weight, number):
    row = call(aten.select.int, x, 0, number % 32)
    return call(aten.select_scatter.default, x, call(aten.add.Tensor, row, number), 1, number % 32)


def build(block, nodes, *, trains):
    """With `trains`, a second half reads the results of the first in reverse, as a backward pass would."""
    graph = torch.fx.Graph()

    def call(target, *args):
        node = graph.call_function(target, args)
        node.meta["val"] = target(*torch.fx.map_arg(args, lambda arg: arg.meta["val"]))
        return node

    x, weight, *tangents = inputs = [
        graph.placeholder(name) for name in ("x", "weight", "tangents")[: 2 + trains]
    ]
    for node in inputs:
        node.meta["val"] = torch.ones(32, 32)
    results = []
    while len(graph.nodes) + trains * len(results) < nodes:
        results.append(x := block(call, x, weight, len(results)))
    for result in reversed(results * trains):
        tangents = [call(aten.mul.Tensor, tangents[0], result)]
    graph.output([x, *tangents])
    return types.SimpleNamespace(graph=graph)


def memory_mb(field):
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(shape, nodes):
    trains = shape == "training"
    block = layers if trains else globals()[shape]
    compile_graph(build(block, 20, trains=trains), Options(), 1 if trains else -1)
    module = build(block, nodes, trains=trains)
    fatwood.reset()
    Path("/proc/self/clear_refs").write_text("5")
    before = memory_mb("VmRSS")
    compile_graph(module, Options(), 1 if trains else -1)
    print(fatwood.stats().compile_seconds, memory_mb("VmHWM") - before)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    if one := parser.parse_args().one:
        measure(one[0], int(one[1]))
        return
    for shape in ("layers", "chain", "writes", "training"):
        rows = [
            subprocess.check_output([sys.executable, __file__, "--one", shape, str(n)]).split() for n in SIZES
        ]
        for figures, unit in zip(zip(*rows, strict=True), ("s  ", "MiB"), strict=True):
            small, large = map(float, figures)
            print(f"{shape:9} {small:7.2f} {unit} to {large:7.2f} {unit} {large / small:5.1f} times")


if __name__ == "__main__":
    main()
