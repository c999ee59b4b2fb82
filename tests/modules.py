"""Runs the samples of PyTorch's `module_db` through `fatwood.compile`, and compares its calls with eager."""

import argparse
import collections
import copy
import functools
import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

import fatwood

ENTRIES = {entry.name: entry for entry in module_db}
CALLS = 3
CLOSE = {"rtol": 1e-4, "atol": 1e-4, "equal_nan": True}
REPLAYED, PYTHON, WRONG = "replayed", "ran as Python", "wrong"


def _varied(tensor, call):
    """Other values for each call, within any bounds that the sample's own keep to."""
    values = tensor.detach().flip(0) if call % 2 and tensor.dim() else tensor.detach()
    if tensor.is_floating_point():
        values = torch.where(values.abs() == 1, values, values * (1 - call / 8))  # Labels are often 1 or -1.
    return torch.empty_like(tensor).copy_(values).requires_grad_(tensor.requires_grad)


def _observe(module, run, sample, call):
    """The outputs, gradients and buffers of one call, and what it has left in its inputs."""
    given = sample.forward_input.args, sample.forward_input.kwargs
    leaves = tree_map_only(torch.Tensor, functools.partial(_varied, call=call), given)
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, leaves)  # A module may write to them.
    torch.manual_seed(call)
    with torch.set_grad_enabled(module.training):
        outputs = tree_leaves(run(*args, **kwargs))
    tracked = [x for x in outputs if isinstance(x, torch.Tensor) and x.requires_grad]
    ends = [x for x in [*tree_leaves(leaves), *module.parameters()] if getattr(x, "requires_grad", False)]
    gradients = []
    if module.training and tracked:
        tangents = [torch.randn(x.shape, dtype=x.dtype, device=x.device) for x in tracked]
        gradients = torch.autograd.grad(tracked, ends, tangents, allow_unused=True)
    inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    return outputs, gradients, [buffer.clone() for buffer in module.buffers()], inputs


def check_sample(entry, sample, device, *, training):
    """Whether its last call was replayed. It raises if any call differs from eager's."""
    fatwood.reset()
    built = sample.constructor_input
    plain = entry.module_cls(*built.args, **built.kwargs).to(device, torch.float32).train(training)
    own = copy.deepcopy(plain)
    compiled = fatwood.compile(own)
    for call in range(CALLS):
        expected = _observe(plain, plain, sample, call)
        before = fatwood.stats()
        torch.testing.assert_close(_observe(own, compiled, sample, call), expected, **CLOSE)
        after = fatwood.stats()
    return after.runs > before.runs and after.uncompiled == before.uncompiled


def check_entry(name, device="cpu", samples=10):
    """For each sample in evaluation and in training: whether it trained, how it went, and why."""
    entry, outcomes = ENTRIES[name], []
    for training in (False, True):
        torch.manual_seed(0)
        found = entry.module_inputs_func(entry, device, torch.float32, training, training)
        found = [sample for sample in found if sample.forward_input]
        for n in sorted({k * len(found) // samples for k in range(samples)} if found else ()):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                warnings.filterwarnings("error", "Fatwood's plan has failed")
                try:
                    is_replayed = check_sample(entry, found[n], device, training=training)
                    outcome = REPLAYED if is_replayed else PYTHON, next(iter(fatwood.stats().uncompiled), "")
                except Exception as error:
                    outcome = WRONG, " ".join(f"{type(error).__name__}: {error}".split())
            outcomes.append((training, outcome[0], f"{name}, sample {n}: {outcome[1][:240]}"))
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as nn.Linear; by default, all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--samples", type=int, default=10, help="of each module, spread over all that it has")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    check = functools.partial(check_entry, device=args.device, samples=args.samples)
    totals = collections.Counter()
    with ProcessPoolExecutor(
        args.jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)
    ) as pool:
        for outcomes in pool.map(check, args.names or ENTRIES):
            for training, outcome, details in outcomes:
                mode = "training" if training else "evaluation"
                totals[mode, outcome] += 1
                if outcome != REPLAYED:
                    print(f"{outcome} in {mode}: {details}", flush=True)
    for mode in ("evaluation", "training"):
        print(f"{mode}:", ", ".join(f"{totals[mode, way]} {way}" for way in (REPLAYED, PYTHON, WRONG)))
    return any(outcome == WRONG for _, outcome in totals)


if __name__ == "__main__":
    sys.exit(main())
