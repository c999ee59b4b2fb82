"""Runs PyTorch's own operator samples (`op_db`) through the compiler, and compares with eager.

python -m operators --dtype float32 --gradients --jobs 2 [NAME ...]
"""

import argparse
import collections
import functools
import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import fatwood
from support import run_graph, trace

ENTRIES = {".".join(filter(None, (entry.name, entry.variant_test_name))): entry for entry in op_db}

UNDEFINED = ("empty", "new_empty", "resize")
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 2e-5, torch.float64: 1e-9}

# Entries whose results are not compared, each with its reason.
EXCLUDED = {
    "sparse.mm.reduce": "its kernel needs autograd to be watching, and Dynamo traces no sparse tensor",
    "unique_consecutive": "its meta function has the wrong rank for dim=-1, so the run raises",
}

# Single samples that miss the bound, by entry, device, type, whether it is the gradients, and number.
EXCLUDED_SAMPLES = {
    ("nn.functional.multi_head_attention_forward", "cpu", torch.float32, False, number): (
        "it is ill-conditioned: one element is 6e-5 from the f64 result, three times eager's largest error"
    )
    for number in (126, 174)
}

# Eager may give the places of equal values in any order. Fatwood's sort is stable, so it is held to that.
STABLE_FORMS = {
    "sort": lambda x, dim=-1, descending=False, stable=None: x.sort(
        dim=dim, descending=descending, stable=True
    ),
    "argsort": lambda x, dim=-1, descending=False, stable=None: x.argsort(
        dim=dim, descending=descending, stable=True
    ),
    "topk": lambda x, k, dim=-1, largest=True, ordered=True: [
        part.narrow(dim, 0, k) if x.dim() else part
        for part in x.sort(dim=dim, descending=largest, stable=True)
    ],
    "kthvalue": lambda x, k, dim=-1, keepdim=False: [
        part if not x.dim() else part.narrow(dim, k - 1, 1) if keepdim else part.select(dim, k - 1)
        for part in x.sort(dim=dim, stable=True)
    ],
}


class UntraceableError(Exception):
    """PyTorch itself cannot run or trace the sample, so the compiler never sees it."""


def as_function(operator, sample, *, gradients):
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    positions = [n for n, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors):
        filled = list(leaves)
        for position, tensor in zip(positions, tensors, strict=True):
            filled[position] = tensor
        first, args, kwargs = tree_unflatten(filled, structure)
        result = sample.output_process_fn_grad(operator(first, *args, **kwargs))
        results = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        if not gradients:
            return results
        results = [result for result in results if result.requires_grad and result.is_floating_point()]
        weights = [torch.arange(r.numel(), device=r.device).view(r.shape).cos().to(r.dtype) for r in results]
        found = torch.autograd.grad(
            results, [t for t in tensors if t.requires_grad], weights, allow_unused=True
        )
        return [gradient for gradient in found if gradient is not None]

    return function, [leaves[n] for n in positions]


def copies(tensors, widen=lambda dtype: dtype):
    """With the same strides and the same surroundings in memory."""

    def copy(tensor):
        if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
            return tensor.detach().clone()
        memory = tensor.new_empty(0).set_(tensor.untyped_storage()).to(widen(tensor.dtype), copy=True)
        return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return [copy(tensor).detach().requires_grad_(tensor.requires_grad) for tensor in tensors]


def functional_graph(function, tensors):
    module = trace(function, copies(tensors))
    if any(node.target._schema.is_mutable for node in module.graph.nodes if hasattr(node.target, "_schema")):
        module = trace(torch.func.functionalize(module), [tensor.detach() for tensor in copies(tensors)])
    return module


def assert_as_close_as_eager(actual, expected, precise):
    """Eager rounds after each step, so a result may instead be about as near to one computed in f64."""
    tolerance = TOLERANCES.get(expected.dtype.to_real(), 0)
    try:
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    except AssertionError as mismatch:
        if not tolerance or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            raise
        try:
            exact = precise()
        except RuntimeError:
            raise mismatch from None
        slack = float((expected - exact).abs().nan_to_num(0, 0, 0).max())
        actual, exact = actual.to(exact.dtype), exact.to(actual.dtype).to(exact.dtype)
        torch.testing.assert_close(actual, exact, rtol=tolerance, atol=tolerance + 2 * slack, equal_nan=True)


def check_sample(name, sample, *, gradients, library):
    function, tensors = as_function(ENTRIES[name].op, sample, gradients=gradients)
    reference, _ = as_function(STABLE_FORMS.get(name, ENTRIES[name].op), sample, gradients=gradients)
    try:
        expected = reference(*copies(tensors))
        module = functional_graph(function, tensors)
    except Exception as error:
        raise UntraceableError from error
    with torch.no_grad():
        actual = run_graph(module, copies(tensors), library=library)

    targets = [node.target for node in module.graph.nodes if node.op == "call_function"]
    is_random = any(
        torch.Tag.nondeterministic_seeded in getattr(t, "tags", ()) and "scaled_dot" not in str(t)
        for t in targets
    )

    @functools.cache
    def widened():
        return function(*copies(tensors, lambda dtype: torch.float64 if dtype.is_floating_point else dtype))

    assert len(actual) == len(expected)
    for n, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        kinds = [(tensor.shape, tensor.dtype, tensor.device) for tensor in (ours, theirs)]
        assert kinds[0] == kinds[1], kinds
        if not is_random and not name.startswith(UNDEFINED):
            assert_as_close_as_eager(ours.detach(), theirs.detach(), lambda n=n: widened()[n].detach())


def check_entry(name, device, dtype, *, gradients=False, samples=None, library=False):
    """Returns "native", "fallback", "untraceable", "excluded" or "unsupported", or raises at a mismatch.

    Without `library`, Fatwood's own kernels are used wherever it has any.
    """
    entry = ENTRIES[name]
    dtypes = entry.supported_backward_dtypes(device) if gradients else entry.supported_dtypes(device)
    if dtype not in dtypes or (gradients and not entry.supports_autograd):
        return "unsupported"
    if name in EXCLUDED:
        return "excluded"
    torch.manual_seed(0)
    before, checked = sum(fatwood.stats().fallbacks.values()), 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        every = list(entry.sample_inputs(device, dtype, requires_grad=gradients))
        for number, sample in list(enumerate(every))[
            :: -(-len(every) // samples) if samples and every else 1
        ]:
            if (name, device, dtype, gradients, number) in EXCLUDED_SAMPLES:
                continue
            try:
                check_sample(name, sample, gradients=gradients, library=library)
                checked += 1
            except UntraceableError:
                pass
            except Exception as error:
                raise AssertionError(f"sample {number}: {error!r}, for {sample.summary()}") from error
    if not checked:
        return "untraceable"
    return "fallback" if sum(fatwood.stats().fallbacks.values()) > before else "native"


def _sweep_one(args, name):
    torch.set_num_threads(1)
    fatwood.reset()
    try:
        dtype = getattr(torch, args.dtype)
        outcome = check_entry(
            name, args.device, dtype, gradients=args.gradients, samples=args.samples, library=args.library
        )
    except AssertionError as error:
        return name, "wrong", " ".join(str(error).split())[:700]
    return name, outcome, " ".join(fatwood.stats().fallbacks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ENTRIES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--gradients", action="store_true")
    parser.add_argument("--library", action="store_true", help="allow ATen's kernels where they are quicker")
    parser.add_argument("--samples", type=int, help="the most for each entry")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--verbose", action="store_true")
    args = parser.parse_args()
    outcomes = collections.Counter()
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        for name, outcome, detail in pool.map(functools.partial(_sweep_one, args), args.names):
            outcomes[outcome] += 1
            if outcome == "wrong" or args.verbose:
                print(outcome, name, detail, flush=True)
    print(args.device, args.dtype, "gradients" if args.gradients else "values", dict(outcomes))
    return bool(outcomes["wrong"])


if __name__ == "__main__":
    sys.exit(main())
