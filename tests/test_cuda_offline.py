"""What can be checked of CUDA without a GPU: NVRTC, the cubin cache, and the declarations."""

import ctypes
import json
import os
import re
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fatwood
import nvrtc_batches
from fatwood._run import host

ROOT = Path(__file__).parents[1]
INCLUDE = next(Path(torch.__file__).parents[1].glob("nvidia/*/include/cublasLt.h"), None)
pytestmark = pytest.mark.skipif(
    INCLUDE is None, reason="this build of PyTorch comes without CUDA's libraries"
)

# Traces on the CPU, and then calls every tensor a GPU's. Each line of input is one more process, forked from
# this one to save importing PyTorch again.
SERVER = """
import json, os, resource, signal, sys, torch, fatwood
from fatwood._bridge import encoding
from fatwood._run.compiler import compile_graph
from fatwood._options import Options
from support import trace

def block(x, weight, ids):
    y = torch.nn.functional.layer_norm(x[ids] @ weight, (64,)).softmax(1)
    return [y, *torch.autograd.grad(y.square().sum(), (x, weight)), ids.cumsum(0), y.argsort()]

def inputs(dtype):
    return [*torch.randn(2, 64, 64, dtype=dtype, requires_grad=True), torch.zeros(9, dtype=torch.int64)]

graphs = {name: trace(block, inputs(getattr(torch, name))) for name in ("float32", "bfloat16", "float16")}
graphs["small"] = trace(lambda x: [x.sin()], [torch.ones(8)])
encoding.DEVICE_NUMBERS[torch.device("cpu")] = 1

def serve(graph, environment, largest_file=None):
    os.environ.update(environment)
    if largest_file:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    compile_graph(graphs[graph], Options(fallback=False))
    os.write(1, b"%d %d\\n" % (fatwood.stats().kernels, fatwood.stats().cache_hits))

for line in sys.stdin:
    children = []
    for request in json.loads(line):
        if not (child := os.fork()):
            try:
                serve(**request)
            except BaseException as error:
                os.write(1, ascii(error).encode() + b"\\n")
            os._exit(0)
        children.append(child)
    for child in children:
        if status := os.waitpid(child, 0)[1]:
            print("crashed with", status, flush=True)
"""


@pytest.fixture(scope="module")
def server():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SERVER], env=environment, **pipes) as process:
        yield process


@pytest.fixture
def build(server, tmp_path):
    """Compiles in new processes, and gives each one's kernels and cache hits."""

    def run(graph="small", *, processes=1, architecture=90, cache=tmp_path / "cache", **more):
        environment = {"FATWOOD_CUDA_OFFLINE": str(architecture), "FATWOOD_CACHE_DIR": str(cache)}
        print(
            json.dumps([{"graph": graph, "environment": environment} | more] * processes),
            file=server.stdin,
            flush=True,
        )
        replies = [server.stdout.readline() for _ in range(processes)]
        assert all(re.fullmatch(r"\d+ \d+\n", reply) for reply in replies), replies
        return [tuple(map(int, reply.split())) for reply in replies]

    return run


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_nvrtc_compiles_a_training_step(build, dtype):
    ((kernels, _),) = build(dtype)
    assert kernels >= 3


def test_the_sweep_of_kernels_finds_the_one_in_a_batch_that_needs_too_much_shared_memory():
    kernel = 'extern "C" __global__ void k(u64 *x) {{ __shared__ u64 s[{}]; s[*x] = 1; *x = s[x[1]]; }}\n'
    batch = [nvrtc_batches.PRELUDE + kernel.format(words) for words in (8, 6144, 6145)]
    options = (b"--gpu-architecture=sm_86",)
    failures = nvrtc_batches.failures_in(ctypes.CDLL(host.nvrtc_path()), batch, options)
    assert list(failures) == batch[2:]
    assert "too much shared" in failures[batch[2]]


def test_a_build_for_rocm_is_not_taken_for_cuda(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    with pytest.raises(fatwood.UnavailableError, match="ROCm"):
        host.cuda_options()


# Offline, each kernel has two variants.
MISS, HIT = [(1, 0)], [(1, 2)]


def test_the_cache_is_private_and_keyed_by_the_architecture(build, tmp_path):
    assert (build(), build(), build(architecture=80)) == (MISS, HIT, MISS)
    for path in [tmp_path / "cache", *files_in(tmp_path)]:
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)


DAMAGE = {
    "emptied": lambda data: b"",
    "truncated": lambda data: data[:-10],
    "lengthened": lambda data: data + b"\0",
    "flipped_first": lambda data: bytes([data[0] ^ 1]) + data[1:],
    "flipped_late": lambda data: data[:-200] + bytes([data[-200] ^ 1]) + data[-199:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_a_miss_and_is_replaced(build, tmp_path, damage):
    build()
    for path in files_in(tmp_path):
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert (build(), build()) == (MISS, HIT)


def test_a_file_under_another_name_is_a_miss(build, tmp_path):
    build()
    first, second = files_in(tmp_path)
    first.write_bytes(second.read_bytes())
    assert build() == [(1, 1)]


def test_a_cache_that_cannot_be_written_is_only_a_miss(build, tmp_path):
    (tmp_path / "file").touch()
    for cache in (tmp_path / "file" / "cache", Path("/proc/self")):
        assert (build(cache=cache), build(cache=cache)) == (MISS, MISS)


def test_a_full_disk_leaves_no_partial_file(build, tmp_path):
    assert build(largest_file=1000) == MISS
    assert files_in(tmp_path) == []


def test_a_cache_that_others_can_write_to_is_not_trusted(build, tmp_path):
    build()
    for path in [tmp_path / "cache", *(tmp_path / "cache").rglob("*")]:
        path.chmod(0o777)
    assert build() == MISS


def test_eight_processes_may_share_a_cache(build, tmp_path):
    assert all(kernels == 1 for kernels, _ in build(processes=8))
    assert len(files_in(tmp_path)) == 2
    assert build() == HIT


def test_the_files_used_longest_ago_go_when_the_cache_is_over_its_bound(build, tmp_path):
    build(architecture=80)
    old = files_in(tmp_path)
    for path in old:
        os.truncate(path, 300 << 20)
        os.utime(path, (0, 0))
    assert (build(), build()) == (MISS, HIT)
    assert not any(path.exists() for path in old)


DECLARATIONS = """
#include <cublasLt.h>
#include <cuda.h>
#include <nvrtc.h>

#include "cuda/nvrtc.h"
#include "cuda/routines/cublas.h"

#define CONSTANT(name, value) _Static_assert((name) == (value), #name);
FW_DRIVER_CONSTANTS(CONSTANT)
FW_CUBLAS_CONSTANTS(CONSTANT)

#define SAME_PLACE(ours, member, theirs, counterpart) \\
    _Static_assert(sizeof(ours) == sizeof(theirs), #ours); \\
    _Static_assert(offsetof(ours, member) == offsetof(theirs, counterpart), #member);
SAME_PLACE(fw_lt_choice, workspace_bytes, cublasLtMatmulHeuristicResult_t, workspaceSize)
SAME_PLACE(fw_lt_choice, reserved, cublasLtMatmulHeuristicResult_t, reserved)
SAME_PLACE(fw_cu_attribute, value, CUlaunchAttribute, value)
SAME_PLACE(fw_cu_launch, grid.threads, CUlaunchConfig, blockDimX)
SAME_PLACE(fw_cu_kernel_node, grid.threads, CUDA_KERNEL_NODE_PARAMS, blockDimX)
SAME_PLACE(fw_cu_kernel_node, arguments, CUDA_KERNEL_NODE_PARAMS, kernelParams)
SAME_PLACE(fw_cu_memset, element_bytes, CUDA_MEMSET_NODE_PARAMS, elementSize)
SAME_PLACE(fw_cu_memset, height, CUDA_MEMSET_NODE_PARAMS, height)
SAME_PLACE(fw_cu_tensor_map, words, CUtensorMap, opaque)
SAME_PLACE(fw_cu_edge, type, CUgraphEdgeData, type)
SAME_PLACE(fw_cu_launch, stream, CUlaunchConfig, hStream)
SAME_PLACE(fw_cu_launch, attribute_count, CUlaunchConfig, numAttrs)

// The compiler objects to a cast between functions whose arguments are passed differently.
#define FUNCTION(result, name, parameters) result(*checked_##name) parameters = (result(*) parameters)name;
FW_DRIVER_FUNCTIONS(FUNCTION)
FW_EDGE_FUNCTIONS(FUNCTION)
FW_NVRTC_FUNCTIONS(FUNCTION)
FW_CUBLAS_FUNCTIONS(FUNCTION)
"""


def test_the_declarations_match_cudas_headers():
    folders = [f"-isystem{folder}" for folder in INCLUDE.parents[2].glob("*/include")]
    folders += [f"-I{ROOT / name}" for name in ("include", "src")]
    command = ["cc", "-fsyntax-only", "-Werror=cast-function-type", *folders, "-xc", "-"]
    done = subprocess.run(command, input=DECLARATIONS, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
