"""Which form of an operator runs: the target's choice, which follows the sizes of each run."""

import json
import os
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fatwood
from fatwood._bridge import encoding
from fatwood._inspect.explain import report_on
from fatwood._run import host
from support import compiled, gpu_architecture, needs_gpu, on_each_device, relative_error, run_python

SORT = "aten.sort.default"


def symbolic(front_end, function, inputs_for, lengths, **options):
    """The function, after calls with these lengths have given it a plan in which the length is a symbol."""
    run = compiled(function, **options) if front_end == "backend" else fatwood.compile(function, **options)
    for length in lengths:
        run(*inputs_for(length))
    return run


def steps_of(run, *inputs):
    """What ran for these inputs. `explain` makes the same report, but compiles anew first."""
    graphs = report_on("a call", lambda: run(*inputs)).graphs
    return {"call" if step.name.startswith("aten.") else step.name for g in graphs for step in g.plan.steps}


def sorted_twice(x):
    """On the CPU, a long row of floats would stay with Fatwood."""
    return (x * 64).int().sort().values + 1


on_each_front_end = pytest.mark.parametrize("front_end", ["backend", "capture"])


@on_each_device
@on_each_front_end
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("first", [10, 3000], ids=["short first", "long first"])
def test_each_length_gets_its_own_step(first, freeze, front_end, device):
    def inputs_for(length):
        return [torch.randn(3, length, device=device)]

    run = symbolic(front_end, sorted_twice, inputs_for, range(first, first + 4), freeze=freeze)
    before = fatwood.stats()
    assert (SORT in before.library_calls) == (first > 2048)
    for length in (20, 2048, 2049, 5000, 30):
        [x] = inputs_for(length)
        torch.testing.assert_close(run(x), sorted_twice(x))
        assert steps_of(run, x) & {"call", "fw_argsort"} == {"call" if length > 2048 else "fw_argsort"}
    assert fatwood.stats().graphs == before.graphs + 1
    assert SORT in fatwood.stats().library_calls
    assert not fatwood.stats().fallbacks


@on_each_front_end
def test_if_a_variant_cannot_be_compiled_the_first_program_serves_with_one_warning(front_end):
    run = symbolic(front_end, sorted_twice, lambda length: [torch.randn(3, length)], range(10, 14))
    x, runs = torch.randn(3, 5000), fatwood.stats().runs
    failure = fatwood.UnavailableError("NVRTC has failed")
    with (
        mock.patch("fatwood._core.compile_variant", side_effect=failure),
        pytest.warns(match="NVRTC") as caught,
    ):
        torch.testing.assert_close([run(x), run(x)], [sorted_twice(x)] * 2)
    assert (len(caught), fatwood.stats().runs) == (1, runs + 2)


def test_without_fallback_no_length_calls_the_library():
    run = symbolic("backend", sorted_twice, lambda length: [torch.randn(3, length)], [10, 11], fallback=False)
    x = torch.randn(3, 5000)
    torch.testing.assert_close(run(x), sorted_twice(x))
    assert (fatwood.stats().graphs, fatwood.stats().library_calls) == (2, {})


@on_each_front_end
def test_the_halves_of_a_training_step_choose_apart(front_end):
    """The gradient of a convolution is ATen's once its windows would be large."""
    layer = torch.nn.Conv2d(16, 2, 3, bias=False)

    def loss(x):
        rows = layer(x).flatten(2)
        return rows.gather(2, rows.int().sort(stable=True).indices).sin().sum()

    def inputs_for(width):
        return [torch.randn(2, 16, 12, width, requires_grad=True)]

    run = symbolic(front_end, loss, inputs_for, range(20, 24))
    for width, libraries in [(30, []), (300, ["sort"]), (3000, ["convolution_backward", "sort"]), (9, None)]:
        [x] = inputs_for(width)
        runs = fatwood.stats().runs
        found, expected = (torch.autograd.grad(f(x), (x, layer.weight)) for f in (run, loss))
        assert max(map(relative_error, found, expected)) < 1e-3
        assert fatwood.stats().runs == runs + 2
        called = sorted(name.split(".")[1] for name in fatwood.stats().library_calls)
        assert libraries is None or called == libraries


def test_a_result_of_the_library_is_returned_without_a_copy():
    def products(x, w):
        y = x @ w
        return y, (x @ w.T).T, y.clone()

    inputs = torch.randn(2, 8, 8, dtype=torch.float64).unbind()
    run = compiled(products)
    found = run(*inputs)
    torch.testing.assert_close(found, products(*inputs), check_stride=True)
    assert found[0].data_ptr() != found[2].data_ptr()
    [graph] = fatwood.explain(run, *inputs).graphs
    assert sorted(step.kernel is None for step in graph.plan.steps) == [False, True, True]


def test_a_lowering_that_declines_is_a_fallback_only_where_it_was_wanted():
    """Without a scale, attention needs a constant width."""
    for dtype, counted in [(torch.float32, "fallbacks"), (torch.float64, "library_calls")]:
        fatwood.reset()
        x = torch.randn(2, 3, 5, 8, dtype=dtype)
        attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        found = compiled(lambda x: attend(x, x, x)[0], dynamic=True)(x)  # noqa: B023
        torch.testing.assert_close(found, attend(x, x, x)[0])
        stats = fatwood.stats()
        assert (
            list(stats.fallbacks | stats.library_calls)
            == list(getattr(stats, counted))
            == [str(attend.default)]
        )


# Nothing runs: it compiles for a GPU that is not there, and asks which program each length would get.
OFFLINE = """
import json, torch, fatwood
from torch.fx.experimental.proxy_tensor import make_fx
from fatwood._bridge import encoding
from fatwood._options import Options
from fatwood._run.compiler import compile_graph

def routines(function, inputs_for, sizes):
    graph = make_fx(function, tracing_mode="symbolic")(*inputs_for(*sizes[0]))
    program = compile_graph(graph, Options(cuda_graphs=False)).forward
    for size in sizes:
        chosen = program.find_variant(inputs_for(*size)) or program
        yield [step.name.removeprefix("fw_") for step in chosen.describe().steps if not step.kernel]

def fixed_width(x):
    int(x.shape[1])
    return x

def attend(query, key):
    query, key = (fixed_width(x)[None, None] for x in (query, key))
    return [torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, key)[0]]

def multiply(x):
    codes = torch.ones(32, 64, dtype=torch.int8)
    return [torch._weight_int8pack_mm(fixed_width(x), codes, torch.ones(32, dtype=x.dtype))]

def rows(width, dtype=torch.float32):
    return lambda *sizes: [torch.ones(size, width, dtype=dtype) for size in sizes]

encoding.DEVICE_NUMBERS[torch.device("cpu")] = 1
print(json.dumps([
    list(routines(attend, rows(8), [(4, 9), (16, 128), (17, 20), (2, 50_000), (40, 3)])),
    list(routines(attend, rows(8, torch.float16), [(17, 20), (500, 385), (500, 384)])),
    list(routines(lambda x: [x.cumsum(0)], rows(1), [(5000,), (4096,), (4097,)])),
    list(routines(multiply, rows(64, torch.bfloat16), [(4,), (65,), (64,)])),
    fatwood.stats().graphs,
]))
"""


@pytest.mark.skipif(not host.nvrtc_path(), reason="this build of PyTorch comes without CUDA's libraries")
def test_a_gpu_chooses_by_queries_lengths_and_rows():
    done = run_python("-c", OFFLINE, FATWOOD_CUDA_OFFLINE="90", PYTHONPATH=os.pathsep.join(sys.path))
    assert done.returncode == 0, done.stderr
    attention, in_halves, scans, products, programs = json.loads(done.stdout)
    own, atens = ["attention"], ["aten._scaled_dot_product_flash_attention_for_cpu.default"]
    assert attention == [own, own, atens, own, atens]
    assert in_halves == [["flex_attention"], atens, ["flex_attention"]]
    assert scans == [["aten.cumsum.default"], ["scan"], ["aten.cumsum.default"]]
    assert products == [["skinny"], ["quantized"], ["skinny"]]
    assert programs == 8


@needs_gpu
@on_each_front_end
@torch.no_grad()
def test_a_short_prompt_does_not_fix_the_attention_of_a_long_one(front_end):
    def attend(x):
        x = x.unflatten(2, (-1, 64)).transpose(1, 2)
        return F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.125) * 2

    def inputs_for(length):
        return [torch.randn(2, length, 128, device="cuda", dtype=torch.bfloat16)]

    run = symbolic(front_end, attend, inputs_for, range(5, 9))
    for_many = "fw_flex_attention" if gpu_architecture() == 90 else "call"
    for length in (9, 300, 12, 500):
        [x] = inputs_for(length)
        assert relative_error(run(x), attend(x.double())) < 1e-2
        steps = steps_of(run, x) & {"call", "fw_attention", "fw_flex_attention"}
        assert steps == {for_many if length > 16 else "fw_attention"}


class Rotation(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = torch.nn.Conv2d(3, 8, 2, stride=2)

    def forward(self, x):
        x = self.patches(x).flatten(2)
        return torch.cat([-x[..., 8:], x[..., :8]], -1).cumsum(-1) @ x.mT


@torch.no_grad()
def test_a_model_on_a_gpu_is_exported_before_any_choice(tmp_path):
    model, x = Rotation(), torch.randn(2, 3, 8, 8)
    fatwood.export(model, x, tmp_path / "cpu.fw")
    with (
        mock.patch.dict(encoding.DEVICE_NUMBERS, {torch.device("cpu"): 1}),
        mock.patch("fatwood._pytorch.allows_tf32", lambda: True),
    ):
        fatwood.export(model, x, tmp_path / "cuda.fw")
    assert (tmp_path / "cuda.fw").read_bytes() == (tmp_path / "cpu.fw").read_bytes()
    assert relative_error(torch.from_numpy(fatwood.load(tmp_path / "cuda.fw")(x.numpy())), model(x)) < 1e-5
