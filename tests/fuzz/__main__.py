"""Compares seeded random programs with eager, and prints each failure, shrunk to a few lines."""

import argparse
import functools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import torch

from fuzz.engines import ENGINES, REFUSED, check_and_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=ENGINES, default="direct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    check = functools.partial(check_and_count, engine=args.engine, device=args.device)
    failures = refusals = graphed = 0
    with ProcessPoolExecutor(
        args.jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)
    ) as pool:
        for report, has_graphs in pool.map(check, range(args.first, args.first + args.count), chunksize=10):
            graphed += has_graphs
            if report:
                refusals += report.startswith(REFUSED)
                failures += not report.startswith(REFUSED)
                print(report, end="\n\n", flush=True)
    print(f"{args.count} programs, {failures} wrong, {refusals} refused, {graphed} in CUDA graphs")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
