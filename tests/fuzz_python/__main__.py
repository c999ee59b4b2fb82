"""Compares seeded Python programs under `fatwood.compile` with eager, and prints each failure, shrunk."""

import argparse
import functools
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import torch

import fatwood
from fuzz_python.programs import random_program
from fuzz_python.sweep import FORK, check_seeds

SEEDS_FOR_A_CHILD = 200


def warm_up():
    """Imports what recordings need, so that no child does. After a backward pass, autograd refuses forks."""
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(False)
    double = fatwood.compile(lambda x: x[1:] * 2)
    for rows in (3, 4, 5):
        double(torch.ones(rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--no-shrinking", action="store_true", help="print failures whole, which is quicker")
    parser.add_argument("--show", action="store_true", help="print the programs, and run none")
    args = parser.parse_args()
    seeds = range(args.first, args.first + args.count)
    if args.show:
        print(*(f"# Seed {seed}\n{random_program(seed).script()}" for seed in seeds), sep="\n\n")
        return False
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CUDA does not survive a fork.
    warm_up()
    shares = [seeds[n : n + SEEDS_FOR_A_CHILD] for n in range(0, len(seeds), SEEDS_FOR_A_CHILD)]
    faults, calls, replays = Counter(), Counter(), Counter()
    with ProcessPoolExecutor(args.jobs, FORK) as pool:
        for results in pool.map(functools.partial(check_seeds, shrinks=not args.no_shrinking), shares):
            for result in results:
                calls[result.phase] += result.calls
                replays[result.phase] += result.replays
                if result.fault:
                    faults[result.fault] += 1
                    print(result.report, end="\n\n", flush=True)
    for fault, count in sorted(faults.items()):
        print(f"{count:6} {fault}")
    for phase, count in sorted(calls.items()):
        print(f"In {phase}, {replays[phase] / max(count, 1):.0%} of {count} calls were replays")
    seconds = os.times().children_user + os.times().children_system
    print(f"{len(seeds)} programs, {faults.total()} wrong, in {seconds:.0f} s of processor time")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
