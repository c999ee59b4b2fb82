"""Runs the sweep of whole models, and keeps each outcome in a file. docs/models.md says what is checked."""

import argparse
import collections
import dataclasses
import gc
import json
import logging
import multiprocessing
import os
import resource
import sys
import tempfile
import time
import warnings
from multiprocessing.connection import wait
from pathlib import Path

import diffusers
import torch
import transformers

from zoo import CASES, page, trial

SECONDS_FOR_A_MODEL = 120  # Of processor time.
BYTES_FOR_A_MODEL = 6 << 30  # A new model may have a size that the general rule misses.


def read(path):
    """A later line takes the place of an earlier one."""
    lines = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {name: trial.Outcome(**outcome) for name, outcome in lines if name in CASES}


def _child(name, sender):
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS_FOR_A_MODEL, SECONDS_FOR_A_MODEL))
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES_FOR_A_MODEL, BYTES_FOR_A_MODEL))
    sender.send(trial.try_case(CASES[name], "cpu"))


def in_forks(names, jobs):
    """The imports and the first recordings of a process cost more than a model does, so they are shared."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    trial.try_case(CASES["LlamaForCausalLM"], "cpu")
    gc.freeze()  # Or each child's collector would copy all of its memory.
    context, running = multiprocessing.get_context("fork"), {}
    while True:
        while len(running) < jobs and (name := next(names, None)):
            receiver, sender = context.Pipe(duplex=False)
            running[receiver] = name, context.Process(target=_child, args=(name, sender))
            running[receiver][1].start()
            sender.close()
        if not running:
            gc.unfreeze()
            return
        for receiver in wait(running):
            name, process = running.pop(receiver)
            try:
                yield name, receiver.recv()
            except EOFError:
                process.join()
                yield name, trial.Outcome(trial.WRONG, f"ends its process with the code {process.exitcode}")
            process.join()


def in_this_process(names, device):
    """CUDA does not survive a fork."""
    torch.backends.cudnn.allow_tf32 = False
    return ((name, trial.try_case(CASES[name], device)) for name in names)


def describe(name, outcome, *, verbose):
    line = f"{name}: {outcome.verdict} {outcome.recordings} {outcome.seconds} s {outcome.cause}"
    return "\n    ".join([" ".join([line, *outcome.fallbacks]), *outcome.details * verbose])


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="by default, all that the file of results lacks")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="on the CPU")
    parser.add_argument("--results", type=Path, default=Path("build/zoo-cpu.jsonl"))
    parser.add_argument("--failing", action="store_true", help="also those that have not settled before")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no model after this long")
    parser.add_argument("--page", type=Path, help="where the manual's page goes, once all have results")
    parser.add_argument("--verbose", action="store_true", help="say why each recording was made")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in CASES]:
        parser.error(f"there is no model named {unknown[0]}")
    return args


def main():
    args = arguments()
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "Fatwood's plan has failed")
    for library in (transformers, diffusers):
        library.logging.set_verbosity(logging.CRITICAL)
    torch.set_num_threads(1)
    done = {
        n for n, known in read(args.results).items() if known.verdict == trial.SETTLED or not args.failing
    }
    if names := args.names or [name for name in CASES if name not in done]:
        deadline = time.monotonic() + args.seconds
        due = (name for name in names if time.monotonic() < deadline)
        outcomes = in_forks(due, args.jobs) if args.device == "cpu" else in_this_process(due, args.device)
        args.results.parent.mkdir(parents=True, exist_ok=True)
        for name, outcome in outcomes:
            print(describe(name, outcome, verbose=args.verbose), flush=True)
            with args.results.open("a") as file:
                print(json.dumps([name, dataclasses.asdict(outcome)]), file=file)
    results = read(args.results)
    verdicts = collections.Counter(outcome.verdict for outcome in results.values())
    print(f"{len(results)} of {len(CASES)} models:", ", ".join(f"{n} {v}" for v, n in verdicts.most_common()))
    if args.page and len(results) == len(CASES):
        args.page.write_text(page.page(results))
    return trial.WRONG in verdicts


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FATWOOD_CACHE_DIR"] = folder  # So that no earlier run has a bearing.
        sys.exit(main())
