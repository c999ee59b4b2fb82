"""Compiles the kernels of real models and of random programs for every GPU architecture. It needs no GPU.

Each subject runs once on the CPU, and its calls are then compiled as if its tensors lay on a GPU.
"""

import argparse
import os
import sys
import types
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import fatwood
from architectures import ARCHITECTURES
from fatwood._bridge import encoding
from fatwood._options import Options
from fatwood._run.compiler import compile_graph
from fuzz.engines import Recorder, run_eager, with_gradients
from fuzz.programs import random_program

GPUS = (75, 80, 86, 89, 90, 100, 120)


def recorded(function, inputs):
    with Recorder(inputs) as recorder:
        outputs = with_gradients(function, inputs)
    recorder.graph.output([recorder.node_of(output) for output in outputs])
    return types.SimpleNamespace(graph=recorder.graph, **recorder.constants)


def of_model(name):
    model, inputs = ARCHITECTURES[name]()

    def outputs(*_weights):
        result = model.eval()(**inputs)
        leaves = tree_leaves(result.to_tuple() if hasattr(result, "to_tuple") else result)
        return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad]

    return recorded(outputs, [weight for weight in model.parameters() if weight.requires_grad])


def of_program(seed):
    program = random_program(seed)
    if run_eager(program, "cpu", 5) is None:  # Eager itself refuses a few.
        return of_program(seed + 1_000_000)
    return recorded(program.function(), program.arguments("cpu")[0])


def of_wide_reductions(dtype):
    x = torch.ones(16, 4096, dtype=dtype)
    return recorded(lambda x: [*x.max(0), x.amin(0), x.mean(0), (x > 0).sum(0)], [x])


def compile_for(gpu, module, options):
    """Each architecture is another device."""
    with (
        mock.patch.dict(encoding.DEVICE_NUMBERS, {torch.device("cpu"): 1 + GPUS.index(gpu)}),
        mock.patch.dict(os.environ, FATWOOD_CUDA_OFFLINE=str(gpu)),
    ):
        compile_graph(module, options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--programs", type=int, default=500)
    parser.add_argument("--in-turn", action="store_true", help="give each subject to one architecture only")
    args = parser.parse_args()
    for dtype in (torch.bfloat16, torch.float64):
        for gpu in GPUS[:: 6 if args.in_turn else 1]:
            compile_for(gpu, of_wide_reductions(dtype), Options(tunes=True))
    subjects = [(of_model, name) for name in args.models] + [(of_program, n) for n in range(args.programs)]
    failures = 0
    for number, (record, subject) in enumerate(subjects):
        torch.manual_seed(0)
        module = record(subject)
        for gpu in [GPUS[number % len(GPUS)]] if args.in_turn else GPUS:
            try:
                compile_for(gpu, module, Options())
            except fatwood.UnavailableError as error:
                failures += 1
                print(f"{subject} for sm_{gpu}: {error}", flush=True)
    print(f"{len(subjects)} subjects, {fatwood.stats().kernels} kernels, {failures} failures")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
