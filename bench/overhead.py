#!/usr/bin/env python3
"""Time what `fatwood.compile` adds to a call: all of a tiny function's replay, and GPT-2's guards."""

import functools
import timeit

import torch

import fatwood
from workloads import gpt2_prefill


def microseconds(call):
    return min(timeit.repeat(call, number=2000, repeat=15)) / 2000 * 1e6


def main():
    torch.set_grad_enabled(False)

    def tiny(x, y):
        return x * y + 1

    compiled, inputs = fatwood.compile(tiny), torch.randn(2, 8).unbind()
    for name, function in (("eager", tiny), ("replay", compiled)):
        print(f"tiny function, {name}: {microseconds(functools.partial(function, *inputs)):.1f} us")

    model = gpt2_prefill("cpu").model
    compiled, args, kwargs = fatwood.compile(model.forward), (torch.zeros(1, 8).long(),), {"use_cache": False}
    compiled(*args, **kwargs)
    (replay,) = compiled._fatwood_cache._replays
    check = functools.partial(replay.match, (args, kwargs, model.forward))
    assert check()
    print(f"GPT-2, {replay.guards.count} guards: {microseconds(check):.1f} us")


if __name__ == "__main__":
    main()
