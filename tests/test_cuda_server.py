"""Fatwood among other threads and streams, whose work it must never disturb."""

import collections
import contextlib
import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fatwood
from support import CALLS_BEFORE_A_GRAPH, compiled, layers, needs_gpu, on_each_front_end, run_python

pytestmark = [needs_gpu]

LONG_STALL = 200_000_000  # Cycles.


@contextlib.contextmanager
def repeating(action):
    """In another thread, whose exception is raised at the end."""
    stop = threading.Event()

    def loop():
        while not stop.is_set():
            action()

    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(loop)
        try:
            yield
        finally:
            stop.set()
        outcome.result()


def make_graphs_beside(action):
    model = layers().requires_grad_(False)
    run, xs = fatwood.compile(model), [torch.randn(n, 64, device="cuda") for n in range(2, 26)]
    for x in xs[:3] * 2:
        run(x)
    with repeating(action):
        results = [[run(x) for _ in range(8)][-1] for x in xs]
    assert_close(results, [model(x) for x in xs], rtol=1e-3, atol=1e-3)
    assert torch.randn(4, device="cuda").isfinite().all()


def test_another_thread_may_draw_while_graphs_are_made():
    make_graphs_beside(lambda: torch.randn(8, device="cuda"))
    assert fatwood.stats().cuda_graph_runs


def test_another_thread_may_wait_for_the_device():
    make_graphs_beside(torch.cuda.synchronize)


def test_another_thread_may_empty_the_allocators_cache():
    make_graphs_beside(lambda: (torch.empty(1 << 24, device="cuda").numel(), torch.cuda.empty_cache()))


def test_no_work_on_a_stream_of_pytorchs_pool_is_captured():
    counts, used = torch.zeros(1 << 22, device="cuda"), []
    torch.cuda.synchronize()

    def request():
        with torch.cuda.stream(torch.cuda.Stream()):
            counts[len(used)].add_(1)
        used.append(None)

    make_graphs_beside(request)
    torch.cuda.synchronize()
    assert counts[: len(used)].eq(1).all()
    assert fatwood.stats().cuda_graph_runs


def test_graphs_may_be_collected_at_any_moment():
    x, thresholds = torch.ones(4, 64, device="cuda"), gc.get_threshold()
    dropped = [fatwood.compile(layers().requires_grad_(False))]
    dropped.append(dropped)
    run = fatwood.compile(layers().requires_grad_(False))
    for _ in range(CALLS_BEFORE_A_GRAPH):
        dropped[0](x)
    expected, _, graph = run(x), run(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        del dropped
        gc.collect()
        y = run(x)
    graph.replay()
    gc.set_threshold(1, 1, 1 << 30)
    try:
        results = [run(x) for _ in range(CALLS_BEFORE_A_GRAPH)]
    finally:
        gc.set_threshold(*thresholds)
    assert_close([y, results[-1]], [expected] * 2, rtol=1e-3, atol=1e-3)


CONVOLUTIONS = """
import torch, fatwood
from fatwood._bridge import steps
from torch import nn

calls, call = [], steps.HostStep.__call__
steps.HostStep.__call__ = lambda *given: calls.append(1) or call(*given)
model = nn.Sequential(*[m for _ in range(6) for m in (nn.Conv2d(64, 64, 3, padding=1), nn.Tanh())])
model, x = model.cuda().requires_grad_(False), torch.empty(4, 64, 32, 32, device="cuda")
for compile in (torch.compile(backend="fatwood"), fatwood.compile):
    run = compile(model)
    for allows_tf32 in (True, False, True):
        torch.backends.cudnn.allow_tf32 = allows_tf32
        for _ in range(12):
            calls.clear()
            y = run(x.normal_())
            torch.cuda.empty_cache()
            litter = [torch.full_like(x, torch.nan) for _ in range(4)]
            del litter
            assert (y - model(x)).abs().max() < (1e-2 if allows_tf32 else 5e-6)
        print(len(calls))
"""


@pytest.mark.parametrize(
    ("variables", "direct_calls"),
    [
        ({}, "0"),
        ({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}, "0"),
        ({"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, "6"),
        ({"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, "6"),
    ],
    ids=["usual", "expandable", "async", "uncached"],
)
def test_atens_kernels_are_captured_where_the_allocator_allows_and_follow_settings(variables, direct_calls):
    done = run_python("-c", CONVOLUTIONS, **variables)
    assert done.stdout.split() == [direct_calls] * 6, done.stderr


def until_it_has_happened(event):
    while not event.query():
        pass


WAITS = {
    "wait_event": lambda event, stream: torch.cuda.current_stream().wait_event(event),
    "wait_stream": lambda event, stream: torch.cuda.current_stream().wait_stream(stream),
    "event.synchronize": lambda event, stream: event.synchronize(),
    "stream.synchronize": lambda event, stream: stream.synchronize(),
    "synchronize": lambda event, stream: torch.cuda.synchronize(),
    "query": lambda event, stream: until_it_has_happened(event),
}


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_for_another_stream_is_never_dropped(name):
    producer, ready, x = torch.cuda.Stream(), torch.cuda.Event(), torch.zeros(1024, device="cuda")
    wait = WAITS[name]

    @fatwood.compile
    def consume(x):
        wait(ready, producer)
        return x * 2

    for n in range(1, 6):
        torch.cuda.synchronize()
        with torch.cuda.stream(producer):
            torch.cuda._sleep(LONG_STALL * (n > 1))  # The recorded call has nothing to wait for.
            x.fill_(n)
            ready.record()
        assert consume(x)[0].item() == 2 * n


def test_streams_draw_different_numbers():
    weight, x = torch.eye(4096, device="cuda"), torch.ones(2048, 4096, device="cuda")

    def function(x):
        for _ in range(6):
            x = (x @ weight).tanh() + 1
        return torch.nn.functional.dropout(x[:8, :512].contiguous())

    streams, masks = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for run in (fatwood.compile(function), compiled(function)):
        for stream in streams * 10:
            with torch.cuda.stream(stream):
                masks.append(run(x) == 0)
    torch.cuda.synchronize()
    assert len(torch.stack(masks).unique(dim=0)) == len(masks)
    assert fatwood.stats().cuda_graph_runs


def cache_writer(compile):
    cache, value = torch.zeros(8, 64, device="cuda"), torch.ones(1, 64, device="cuda")
    write = compile(lambda cache, at: cache.index_copy_(0, at, value * 2))
    for _ in range(3):
        write(cache, torch.zeros(1, dtype=torch.int64, device="cuda"))
    return cache, lambda at: write(cache, at)


@on_each_front_end
def test_a_bad_index_is_raised_on_its_own_stream_and_loses_no_other_write(compile):
    cache, write = cache_writer(compile)
    at, faulty = torch.tensor([[100], [1], [2], [3]], device="cuda"), torch.cuda.Stream()
    at = [row.clone() for row in at]
    torch.cuda.synchronize()
    with torch.cuda.stream(faulty):
        torch.cuda._sleep(LONG_STALL)
        write(at[0])
        write(at[1])  # The fault has not happened yet.
    torch.cuda.synchronize()
    write(at[2])
    with torch.cuda.stream(faulty):
        with pytest.raises(IndexError):
            write(at[3])
        write(at[3])
    torch.cuda.synchronize()
    assert cache[:, 0].tolist() == [2, 2, 2, 2, 0, 0, 0, 0]


def test_a_bad_index_in_the_callers_graph_loses_no_later_write_and_is_raised():
    cache, write = cache_writer(fatwood.compile)
    at, graph = torch.zeros(1, dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        write(at)
    for position in (1, 100, 2, 3):
        at.fill_(position)
        graph.replay()
    assert cache[:, 0].tolist() == [2, 2, 2, 2, 0, 0, 0, 0]
    with pytest.raises(IndexError):
        write(at)


def test_a_sorted_scatter_with_a_bad_index_leaves_its_input_alone():
    run = compiled(lambda total, at, rows: total.index_add_(0, at, rows))
    total, rows = torch.zeros(8, 64, device="cuda"), torch.ones(32, 64, device="cuda")
    at = torch.arange(32, device="cuda")
    with pytest.raises(IndexError):
        run(total, at, rows)
        torch.cuda.synchronize()
        run(total, at * 0, rows)
    assert not total.any()


@pytest.mark.parametrize("warmups", [1, 3])
def test_the_caller_may_capture_a_function_that_draws(warmups):
    model, x, graph = (
        layers().requires_grad_(False),
        torch.ones(64, 64, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    run = fatwood.compile(lambda x: torch.nn.functional.dropout(model(x)))
    for _ in range(warmups):
        run(x)
    with torch.cuda.graph(graph):
        y = run(x)
    draws = []
    for _ in range(2):
        graph.replay()
        draws.append(y.clone())
        assert_close(y, 2 * model(x) * (y != 0), rtol=1e-3, atol=1e-3)
    assert not torch.equal(*draws)


def test_a_first_product_may_be_inside_the_callers_capture():
    script = """
import torch, fatwood
model, x, graph = torch.nn.Linear(64, 64).cuda(), torch.ones(64, 64, device="cuda"), torch.cuda.CUDAGraph()
run = fatwood.compile(model.requires_grad_(False))
expected = run(x)
with torch.cuda.graph(graph):
    y = run(x)
graph.replay()
torch.testing.assert_close(y, expected)
assert fatwood.stats().runs
"""
    done = run_python("-c", script)
    assert done.returncode == 0, done.stderr


def memory_in_use():
    gc.collect()
    torch.cuda.synchronize()
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return torch.cuda.memory_reserved(), resident_pages * 4096


def test_a_server():
    threads, rounds, requests_per_round = 8, 5, 500
    model, table = layers().requires_grad_(False), torch.randn(100, 64, device="cuda")

    def handle(ids, cache, at):
        hidden = model(table[ids])
        cache.index_copy_(0, at, hidden[:1])
        return hidden, torch.multinomial((4 * hidden).softmax(-1), 1)

    def new_request(size, high=100):
        return torch.randint(high - 100, high, (size,), device="cuda"), torch.randint(8, (1,), device="cuda")

    run, answers, streams = (
        fatwood.compile(handle),
        model(table),
        [torch.cuda.Stream() for _ in range(threads)],
    )
    for size in (2, 3, 4) * 2:
        ids, at = new_request(size)
        run(ids, torch.zeros(8, 64, device="cuda"), at)
    torch.cuda.synchronize()

    def serve(number, seed):
        rng, seen = random.Random(seed), collections.Counter()
        with torch.cuda.stream(streams[number]):
            cache, worst = torch.zeros(8, 64, device="cuda"), torch.zeros((), device="cuda")
            for _ in range(requests_per_round):
                ids, at = new_request(rng.randint(2, 17))
                if number % 2 and rng.random() < 0.01:  # The other threads must never see an IndexError.
                    before = cache.clone()
                    with pytest.raises(IndexError):
                        run(ids + 100, cache, at)
                        streams[number].synchronize()
                        run(ids, cache, at)
                    assert torch.equal(cache, before)
                    seen["bad"] += 1
                hidden, tokens = run(ids, cache, at)
                worst = worst.maximum((hidden - answers[ids]).abs().max())
                worst = worst.maximum((cache[at] - hidden[:1]).abs().max())
                worst = worst.maximum(((tokens < 0) | (tokens >= 64)).any())
                seen["requests"] += 1
                chance = rng.random()
                if chance < 0.02:
                    torch.cuda.synchronize()
                elif chance < 0.1:
                    streams[number].synchronize()
                elif chance < 0.11:
                    gc.collect(1)
            assert float(worst) < 1e-3
        return seen

    seen, memory, before = collections.Counter(), [], fatwood.stats()
    with ThreadPoolExecutor(threads) as pool:
        for n in range(rounds):
            seen = sum(pool.map(serve, range(threads), range(n * threads, (n + 1) * threads)), seen)
            memory.append(memory_in_use())
    stats = fatwood.stats()
    print(dict(seen), f"{stats.cuda_graph_runs} of {stats.runs} runs from graphs; bytes {memory}")
    assert seen["requests"] == 20_000
    assert seen["bad"] > 50
    assert stats.uncompiled == before.uncompiled
    assert stats.cuda_graph_runs > 0.8 * seen["requests"]
    assert all(last <= second + (16 << 20) for second, last in zip(memory[1], memory[-1], strict=True))
