"""Replays from CUDA graphs, which must never be seen but for their speed."""

import contextlib
import gc
import threading
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fatwood
from support import compiled, layers, needs_gpu, on_each_front_end, run_python

pytestmark = [needs_gpu]

CALLS = 12


def assert_near(actual, expected):
    assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@on_each_front_end
@pytest.mark.parametrize("rows", [4, 8192], ids=["small", "large"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_results_are_never_overwritten(mode, rows, compile):
    model = layers()
    run, kept = compile(model), []
    with mode():
        for n in range(3 * CALLS):
            x = torch.randn(rows, 64, device="cuda")
            y = run(x)
            assert_near(y, model(x))
            if n % CALLS == CALLS - 1:
                kept.append((x, y))
            del x, y
        for x, y in kept:
            assert_near(y, model(x))
    assert fatwood.stats().cuda_graph_runs > CALLS


@on_each_front_end
def test_sizes_and_weights_may_change(compile):
    model = layers()
    run = compile(model)
    with torch.no_grad():
        for n in range(5 * CALLS):
            x = torch.randn([3, 5, 9][n % 3], 64, device="cuda")
            model[0].weight.data.mul_(1.01)
            if n % 20 == 19:
                model[3].weight.data = torch.randn_like(model[3].weight)
            assert_near(run(x), model(x))
    assert fatwood.stats().cuda_graph_runs > CALLS


@on_each_front_end
def test_a_cache_is_written_in_place(compile):
    model = layers()

    def step(cache, x, position):
        cache.index_copy_(0, position, model(x))
        return cache.sum(0)

    run, caches = compile(step), torch.zeros(2, 2, 2 * CALLS, 64, device="cuda")
    with torch.no_grad():
        for n in range(2 * CALLS):
            x, position = torch.randn(1, 64, device="cuda"), torch.tensor([n], device="cuda")
            for ours, theirs in caches:
                assert_near(run(ours, x, position), step(theirs, x, position))
    assert_near(caches[:, 0], caches[:, 1])
    assert fatwood.stats().cuda_graph_runs


@on_each_front_end
def test_a_growing_cache_leaves_the_rest_in_graphs(compile):
    """With so many queries, the attention is a captured step of ATen."""
    model = layers().requires_grad_(False)

    def step(keys, x):
        keys = torch.cat([keys, model(x)], 2)
        return keys, model(torch.nn.functional.scaled_dot_product_attention(x, keys, keys))

    run, keys = compile(step), torch.randn(2, 2, 3000, 64, device="cuda")
    for _ in range(5 * CALLS):
        x = torch.randn(2, 2, 17, 64, device="cuda")
        assert_near(results := run(keys, x), step(keys, x))
        keys = results[0]
    assert fatwood.stats().cuda_graph_runs > 3 * CALLS


@on_each_front_end
def test_random_numbers_follow_the_generator(compile):
    model = layers()
    run, x = compile(lambda x: torch.nn.functional.dropout(model(x))), torch.randn(4, 64, device="cuda")
    draws = []
    with torch.no_grad():
        for _ in range(3):
            torch.manual_seed(1)
            draws.append(torch.stack([run(x) for _ in range(CALLS)]))
    assert torch.equal(draws[1], draws[2])
    assert len((draws[2] == 0).unique(dim=0)) == CALLS
    assert fatwood.stats().cuda_graph_runs


@on_each_front_end
def test_several_forward_passes_may_wait_for_their_backward(compile):
    model = layers()
    run = compile(model)

    def gradients(function, batches):
        for loss in [function(x).square().mean() for x in batches]:
            loss.backward()
        found = [weight.grad for weight in model.parameters()]
        model.zero_grad()
        return found

    def compare(batches):  # No tensor outlives it, so addresses recur and graphs are made for them.
        assert_near(gradients(run, batches), gradients(model, batches))

    for _ in range(CALLS):
        compare(torch.randn(3, 16, 64, device="cuda").unbind())
    assert fatwood.stats().cuda_graph_runs > CALLS


@on_each_front_end
def test_threads_with_streams_of_their_own(compile):
    model, errors = layers().requires_grad_(False), []
    run = compile(model)
    for _ in range(3):
        run(torch.randn(4, 64, device="cuda"))

    def work(stream):
        with torch.cuda.stream(stream):
            for _ in range(5 * CALLS):
                x = torch.ones(4, 64, device="cuda").mul_(len(errors)).cos()
                errors.append((run(x) - model(x)).abs().max())

    torch.cuda.synchronize()
    streams = [torch.cuda.Stream(), torch.cuda.Stream(), None, None]
    threads = [threading.Thread(target=work, args=(stream,)) for stream in streams]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    assert len(errors) == 20 * CALLS
    assert float(torch.stack(errors).max()) < 1e-3
    assert fatwood.stats().cuda_graph_runs


@on_each_front_end
def test_the_caller_may_capture_a_function_that_has_graphs_already(compile):
    model, x, graph = (
        layers().requires_grad_(False),
        torch.randn(4, 64, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    run = compile(model)
    for _ in range(CALLS):
        run(x)
    with torch.cuda.graph(graph):
        y = run(x)
    x.normal_()
    graph.replay()
    assert_near(y, model(x))


def test_the_option_turns_them_off():
    run = compiled(layers(), cuda_graphs=False)
    for _ in range(CALLS):
        run(torch.ones(4, 64, device="cuda"))
    assert fatwood.stats().cuda_graph_runs == 0


def test_a_bad_index_in_a_replay_is_reported():
    model, table = layers().requires_grad_(False), torch.randn(10, 64, device="cuda")
    run, ids = compiled(lambda ids: model(table[ids])), torch.zeros(4, dtype=torch.int64, device="cuda")
    for _ in range(CALLS):
        run(ids)
    with pytest.raises(IndexError):
        run(ids + 10)
        torch.cuda.synchronize()
        run(ids)
    assert_near(run(ids), model(table[ids]))


def reserved():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def test_the_memory_held_is_bounded_and_is_given_back():
    model = layers(512).requires_grad_(False)
    run, before, held = compiled(model, dynamic=True), reserved(), []
    for rows in range(4000, 4100):
        x = torch.ones(rows, 512, device="cuda")
        for _ in range(5):
            run(x)
        held.append(reserved())
    assert fatwood.stats().cuda_graph_runs
    assert held[-1] <= held[40] + (32 << 20)
    del run, x
    fatwood.reset()
    assert reserved() <= before + (32 << 20)


def test_no_large_block_of_the_recorded_step_stays_reserved():
    class Wide(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).exp().log().sum()

    with torch.cuda.stream(torch.cuda.Stream()):  # It has no workspaces yet.
        model, x = Wide(8, 1 << 14, device="cuda"), torch.ones(1 << 13, 8, device="cuda")
        torch.nn.functional.linear(x[:2], model.weight, model.bias).mm(model.weight)
        before = reserved()
        fatwood.compile(model)(x).backward()
        assert reserved() <= before + (128 << 20)


def convolve_after_a_move():
    def twice(x):
        for _ in range(2):
            x = torch.nn.functional.conv1d(x.sin(), weight)
        return x.sum()

    x, weight = (torch.rand(size, device="cuda").double() for size in ((256, 64, 1024), (64, 64, 3)))
    run = fatwood.compile(twice, strict=True)
    run(x), run(x), reserved(), run(x)
    without_a_graph = torch.cuda.memory_reserved()
    for _ in range(CALLS):
        expected = run(x)
    assert torch.cuda.memory_reserved() < without_a_graph + x.nbytes
    moved, before, graph_runs = x.clone(), reserved(), fatwood.stats().cuda_graph_runs
    assert_near(run(moved), expected)
    assert fatwood.stats().cuda_graph_runs == graph_runs + 1
    assert torch.cuda.memory_reserved() < before + x.nbytes


def test_captured_operators_take_no_second_memory():
    """ATen's operators are captured only in a process with no other thread."""
    done = run_python(
        "-c", "import test_cuda_graphs as t; t.convolve_after_a_move()", cwd=Path(__file__).parent
    )
    assert done.returncode == 0, done.stderr


@contextlib.contextmanager
def little_memory():
    torch.cuda.set_per_process_memory_fraction((reserved() + (48 << 20)) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@on_each_front_end
@pytest.mark.parametrize("earlier_calls", [2, 3, 4])
def test_running_out_of_memory_raises_and_the_next_call_works(earlier_calls, compile):
    torch.cuda.empty_cache()  # Or x could pin a large free block, whose rest would serve the call.
    model, x = layers(512).requires_grad_(False), torch.randn(1 << 15, 512, device="cuda")
    run = compile(lambda x: model(x).sum(0))
    for _ in range(earlier_calls):
        run(x)
    if not fatwood.stats().cuda_graph_runs:
        with little_memory(), pytest.raises(torch.OutOfMemoryError):
            run(x)
    for _ in range(CALLS):
        assert_close(run(x), model(x).sum(0), rtol=1e-3, atol=0.1)
    assert fatwood.stats().cuda_graph_runs


@on_each_front_end
def test_a_replayed_backward_half_follows_the_layouts_that_hooks_give_saved_tensors(compile):
    model = layers().bfloat16()

    def function(x):
        heads = model(x).unflatten(-1, (1, 64)).transpose(1, 2)
        mixed = torch.nn.functional.scaled_dot_product_attention(
            heads, heads.sin(), heads.cos(), is_causal=True
        )
        return model(mixed.transpose(1, 2).flatten(2)).float().square().sum()

    def with_gaps(saved):
        return torch.stack([saved, -saved], 1)[:, 0] if saved.dim() == 4 and saved.size(-1) == 64 else saved

    run, weights = compile(function), list(model.parameters())
    for n in range(CALLS + 4):
        x = torch.randn(2, 32, 64, device="cuda", dtype=torch.bfloat16)
        unpack = with_gaps if n >= CALLS else lambda saved: saved
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, unpack):
            loss = run(x)
        for actual, expected in zip(
            *(torch.autograd.grad(y, weights) for y in (loss, function(x))), strict=True
        ):
            assert (actual - expected).float().norm() <= 0.1 * expected.float().norm()
    assert fatwood.stats().cuda_graph_runs
