#!/usr/bin/env python3
"""Time engines on the CPU in one process, a step each in turn, so that a busy machine slows them alike.

    turns.py --limits build/limits --suite jobs pretrain lora

Prints a row per pair, with its median step and the workload's floor. That is the time that its matmuls and
convolutions, or reading its weights at each forward pass, would take at the limits that `limits.c` measures
before and after.
"""

import argparse
import importlib
import math
import statistics
import subprocess
import time
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from race import compile_workload, print_row


def built(build):
    torch.manual_seed(0)
    with torch.enable_grad():
        workload = build("cpu")
    torch.set_grad_enabled(workload.training)
    return workload


def warmed_up(build, engine):
    workload = built(build)
    compile_workload(workload, engine)
    for _ in range(1 + workload.warmup_steps):
        workload.step()
    return workload.step


def uncounted_products():
    """PyTorch's counter knows nothing of bitsandbytes' matmul."""
    product = getattr(torch.ops.bitsandbytes, "gemm_4bit", None)
    return {product: lambda x, *_, out_shape, **__: 2 * math.prod(out_shape) * x[-1]} if product else {}


def work_of(build):
    """The FLOP and the bytes of a step. A table of embeddings is not read whole, unless a layer shares it."""
    workload, passes = built(build), []
    workload.model.register_forward_pre_hook(lambda *_: passes.append(None))
    with FlopCounterMode(display=False, custom_mapping=uncounted_products()) as counter:
        workload.step()
    layers = [layer for layer in workload.model.modules() if not isinstance(layer, torch.nn.Embedding)]
    weights = {weight for layer in layers for weight in layer.parameters(recurse=False)}
    return counter.get_total_flops(), len(passes) * sum(weight.nbytes for weight in weights)


def read_limits(program):
    return [float(word) * 1e9 for word in subprocess.check_output([program]).split()]


def take_turns(steps, work, args):
    """Each engine's median seconds, and the floor. A busy neighbour lowers a limit, so the best counts."""
    before, order = read_limits(args.limits), list(steps)
    times = {engine: [] for engine in steps}
    end = time.perf_counter() + args.seconds
    while len(times[order[0]]) < 7 or time.perf_counter() < end:
        for engine in order:
            start = time.perf_counter()
            steps[engine]()
            times[engine].append(time.perf_counter() - start)
        order.append(order.pop(0))
    limits = map(max, before, read_limits(args.limits))
    floor = max(amount / limit for amount, limit in zip(work, limits, strict=True))
    return {engine: statistics.median(taken) for engine, taken in times.items()}, floor


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", help="all of the suite, unless named")
    parser.add_argument("--suite", default="workloads", help="module that defines WORKLOADS")
    parser.add_argument("--engines", default="eager,inductor,fatwood.whole", help="separated by commas")
    parser.add_argument("--seconds", type=float, default=6.0, help="time spent on timed steps")
    parser.add_argument("--limits", default="build/limits", help="the program that limits.c builds")
    parser.add_argument("--json", type=Path, help="append the rows to this file")
    args = parser.parse_args()
    suite = importlib.import_module(args.suite).WORKLOADS
    for name in args.workloads or suite:
        torch.compiler.reset()
        work = work_of(suite[name])
        steps = {engine: warmed_up(suite[name], engine) for engine in args.engines.split(",")}
        medians, floor = take_turns(steps, work, args)
        del steps
        for engine, median in medians.items():
            print_row(name, engine, {"step_ms": median * 1e3, "floor_ms": floor * 1e3}, args.json)


if __name__ == "__main__":
    main()
