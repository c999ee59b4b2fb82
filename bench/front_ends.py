#!/usr/bin/env python3
"""Time the two front ends in one process, a step each in turn, so that a busy machine slows both alike."""

import argparse
import importlib
import statistics
import time

import torch

from race import engine

FRONT_ENDS = ("fatwood", "fatwood.compile")


def warmed_up(build, front_end):
    torch.manual_seed(0)
    with torch.enable_grad():
        workload = build("cpu")
    torch.set_grad_enabled(workload.training)
    workload.model.forward = engine(front_end)(workload.model.forward)
    for _ in range(1 + workload.warmup_steps):
        workload.step()
    return workload


def seconds_of(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def speed_ups(build, seconds):
    """Of `fatwood.compile` over the backend, for each round."""
    torch.compiler.reset()
    steps = {name: warmed_up(build, name).step for name in FRONT_ENDS}
    order, ratios, end = FRONT_ENDS, [], time.perf_counter() + seconds
    while len(ratios) < 10 or time.perf_counter() < end:
        taken = {name: seconds_of(steps[name]) for name in order}
        ratios.append(taken["fatwood"] / taken["fatwood.compile"])
        order = order[::-1]
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="all of the suite, unless named")
    parser.add_argument("--suite", default="workloads", help="module that defines WORKLOADS")
    parser.add_argument("--seconds", type=float, default=10.0, help="time spent on timed steps")
    args = parser.parse_args()
    suite = importlib.import_module(args.suite).WORKLOADS
    for name in args.workloads or suite:
        low, median, high = statistics.quantiles(speed_ups(suite[name], args.seconds))
        print(f"{name:18} {median:.3f}, quartiles {low:.3f} and {high:.3f}", flush=True)


if __name__ == "__main__":
    main()
