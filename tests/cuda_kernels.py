"""Compiles the kernels of real models and of random programs for every GPU architecture. It needs no GPU.

Each subject runs once on the CPU, and its calls are then compiled as if its tensors lay on a GPU.
"""

import argparse
import collections
import ctypes
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import nvrtc_batches
from architectures import ARCHITECTURES
from fatwood._bridge import encoding
from fatwood._options import Options
from fatwood._run import host
from fatwood._run.compiler import compile_graph
from fuzz.engines import recorded, run_eager
from fuzz.programs import random_program

FAMILIES = [(75,), (80, 86, 89), (90,), (100, 120)]
GPUS = tuple(gpu for family in FAMILIES for gpu in family)
NVRTC = host.nvrtc_path()
DECODING = [(torch.bfloat16, 16, 64), (torch.float16, 8, 256), (torch.float32, 8, 512)]
MANY_QUERIES = [(torch.bfloat16, 40), (torch.float16, 256)]
GENERAL = "typedef i64 address;"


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


def of_decoding(case):
    """Each of these has another shape of block."""
    dtype, heads, width = case
    query, key = torch.ones(1, heads, 1, width, dtype=dtype), torch.ones(1, 1, 9, width, dtype=dtype)
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return recorded(lambda q, k: [attend(q, k, k, attn_mask=k[..., :1].mT)[0]], [query, key])


def of_many_queries(case):
    """With a mask that is loaded, and long enough to have hidden blocks."""
    dtype, width = case
    query = torch.ones(1, 2, 512, width, dtype=dtype)
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return recorded(lambda q: [attend(q, q, q, attn_mask=q[..., :1].mT)[0]], [query])


def compile_for(gpu, module, options):
    """Each architecture is another device."""
    with (
        mock.patch.dict(encoding.DEVICE_NUMBERS, {torch.device("cpu"): 1 + GPUS.index(gpu)}),
        mock.patch.dict(os.environ, FATWOOD_CUDA_OFFLINE=str(gpu)),
    ):
        compile_graph(module, options)


def sources_of(models, programs):
    """For each set of NVRTC's options, which name the architecture, each source and its first subject."""
    found, subject = collections.defaultdict(dict), None
    recorder = nvrtc_batches.Recorder(
        NVRTC, lambda source, options: found[options].setdefault(source, subject)
    )
    subjects = [(of_wide_reductions, dtype) for dtype in (torch.bfloat16, torch.float64)]
    subjects += [(of_decoding, case) for case in DECODING]
    subjects += [(of_many_queries, case) for case in MANY_QUERIES]
    subjects += [(of_model, name) for name in models] + [(of_program, n) for n in range(programs)]
    with (
        mock.patch.object(host, "nvrtc_path", lambda: recorder.path),
        mock.patch.dict(os.environ, FATWOOD_CACHE_DIR=os.devnull),  # What the recorder makes is no code.
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        for record, subject in subjects:
            torch.manual_seed(0)
            module = record(subject)
            for gpu in GPUS:
                options = Options(tunes=record is of_wide_reductions, fallback=record is not of_many_queries)
                compile_for(gpu, module, options)
    return found


def quick_share(found):
    """Leaves out the general variants, and deals out the generated kernels that a whole family has in common.

    A source with macros is written by hand and uses special instructions, so every architecture keeps it.
    """
    options_of = dict(zip(GPUS, found, strict=True))
    share = {options: [s for s in sources if GENERAL not in s] for options, sources in found.items()}
    for family in FAMILIES:
        members = [options_of[gpu] for gpu in family]
        common = [s for s in share[members[0]] if all(s in found[options] for options in members)]
        dealt = [source for source in common if not nvrtc_batches.has_macros(source)]
        owners = {source: members[n % len(members)] for n, source in enumerate(dealt)}
        for options in members:
            share[options] = [source for source in share[options] if owners.get(source, options) == options]
    return share


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--programs", type=int, default=500)
    parser.add_argument("--quick", action="store_true", help="optimize less, and compile fewer repeats")
    args = parser.parse_args()
    found, nvrtc = sources_of(args.models, args.programs), ctypes.CDLL(NVRTC)
    assert len(found) == len(GPUS)
    work = [
        (batch, options)
        for options, sources in (quick_share(found) if args.quick else found).items()
        for batch in nvrtc_batches.batches_of(sources)
    ]
    hurry = (b"--Ofast-compile=max",) if args.quick else ()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        outcomes = list(pool.map(lambda job: nvrtc_batches.failures_in(nvrtc, job[0], job[1] + hurry), work))
    for (_, options), failures in zip(work, outcomes, strict=True):
        for source, log in failures.items():
            print(f"{found[options][source]} with {options[0].decode()}: {log}")
    kernels, failures = sum(len(batch) for batch, _ in work), sum(map(len, outcomes))
    print(f"{kernels} kernels for {len(found)} architectures, {failures} failures")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
