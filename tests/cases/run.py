#!/usr/bin/env python3
"""Run every case of a file under one engine: `fatwood.compile`, or a torch.compile backend's name."""

import argparse
import contextlib
import copy
import functools
import importlib
import runpy
import sys
from collections.abc import Callable
from typing import Any

import torch


def rehearsed(compile: Callable[[Any], Any], function: Any, times: int = 1) -> Callable[..., Any]:
    """Make each call on copies first, so that the call that counts is a replay."""
    compiled = compile(function)
    buffers = list(function.buffers()) if isinstance(function, torch.nn.Module) else []

    def call(*args: Any, **kwargs: Any) -> Any:
        saved = [buffer.clone() for buffer in buffers]
        for _ in range(times):
            with (
                torch.random.fork_rng(range(torch.cuda.device_count())),
                contextlib.suppress(IndexError, RuntimeError),
            ):
                compiled(*copy.deepcopy(args), **copy.deepcopy(kwargs))
        for buffer, value in zip(buffers, saved, strict=True):
            buffer.data.copy_(value)
        return compiled(*args, **kwargs)

    return call


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("engine")
    parser.add_argument(
        "--must-compile", action="store_true", help="fail a case in which no Fatwood plan ran"
    )
    args = parser.parse_args()

    if args.engine == "fatwood.compile":
        compile = importlib.import_module("fatwood").compile
    else:
        compile = functools.partial(torch.compile, backend=args.engine)
    if args.must_compile:
        fatwood = importlib.import_module("fatwood")
        compile = functools.partial(rehearsed, compile)
    passed = failed = 0
    for name, case in runpy.run_path(args.file).items():
        if not name.startswith("case_"):
            continue
        torch.compiler.reset()
        try:
            before = fatwood.stats().runs if args.must_compile else 0
            case(compile)
            assert not args.must_compile or fatwood.stats().runs > before, "no plan ran"
        except Exception as error:
            failed += 1
            message = " ".join(str(error).split())[:240]
            print(f"FAIL {name}: {type(error).__name__}: {message}", flush=True)
        else:
            passed += 1
    print(f"{passed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
