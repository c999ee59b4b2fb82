"""Bad shapes, threads, `fork`, Ctrl-C, and the limits of size."""

import gc
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import fatwood
from fatwood._capture.replay import heap
from fatwood._options import Options
from fatwood._run.compiler import compile_graph
from support import compiled, on_each_device, run_python, trace


def test_a_bad_shape_raises_and_the_next_call_works():
    run = compiled(lambda x, y: x @ y, dynamic=True)
    run(torch.ones(2, 3), torch.ones(3, 4))
    with pytest.raises(RuntimeError):
        run(torch.ones(2, 3), torch.ones(5, 4))
    assert run(torch.ones(2, 5), torch.ones(5, 4)).unique().tolist() == [5]


def test_an_exception_of_one_of_atens_steps_passes_through():
    run = compiled(lambda x: torch.multinomial(x * 2, 1) + 1)
    with pytest.raises(RuntimeError, match="probability"):
        run(-torch.eye(3))
    assert run(torch.eye(3)).tolist() == [[1], [2], [3]]


def test_a_result_too_large_for_memory_raises():
    run = compiled(lambda x: x.expand(2**50) + 1)
    with pytest.raises(RuntimeError, match="allocate"):
        run(torch.ones(1))


@on_each_device
def test_many_threads_may_run_one_program(device):
    def program(x):
        return torch.fft.fft((x @ x.T).softmax(1)).real.sum(0)

    run, batches = compiled(program), torch.randn(64, 90, 70, device=device) / 8
    run(batches[0])
    with ThreadPoolExecutor(8) as pool:
        torch.testing.assert_close(
            list(pool.map(run, batches)), list(map(program, batches)), rtol=1e-4, atol=1e-4
        )


def test_other_threads_run_while_a_plan_does():
    x, ticks, is_done = torch.randn(1500, 1500), [], threading.Event()
    program = compile_graph(trace(lambda x: [x @ x], [x]), Options()).forward

    def tick():
        while not is_done.wait(0.0001):
            ticks.append(1)

    (thread := threading.Thread(target=tick)).start()
    before = len(ticks)
    program([x])
    during = len(ticks) - before
    is_done.set()
    thread.join()
    assert during > 3


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_runs_and_compiles():
    x = torch.randn(300, 300)
    graph = trace(lambda x: [(x @ x).softmax(1)], [x])
    program = compile_graph(graph, Options()).forward
    (expected,) = program([x])
    child = os.fork()
    if child == 0:
        status = 1
        try:
            signal.alarm(60)
            # As in a DataLoader's worker: PyTorch's own threads do not survive a fork.
            torch.set_num_threads(1)
            programs = [program, compile_graph(graph, Options()).forward]
            status = int(not all(torch.equal(each([x])[0], expected) for each in programs))
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_ctrl_c_ends_a_run_and_the_next_call_works():
    def chain(x, count):
        for _ in range(200):
            x = (x @ x).tanh()
        count.add_(x.sum() * 0 + 1)
        return [x]

    x, count = torch.eye(400), torch.zeros(())
    program = compile_graph(trace(chain, [x, count]), Options()).forward
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.005)
            program([x, count])
    finally:
        signal.signal(signal.SIGALRM, handler)
    assert count == 0
    program([x, count])
    assert count == 1


def test_giving_back_memory_spares_the_products_of_other_threads():
    x = torch.randn(300, 300)
    with ThreadPoolExecutor(2) as pool:
        products = [pool.submit(torch.mm, x, x) for _ in range(200)]
        while not products[-1].done():
            heap.release_unused()
    torch.testing.assert_close([product.result() for product in products], [x @ x] * 200)


def resident_kibibytes():
    gc.collect()
    return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def test_memory_stays_flat_over_100000_calls():
    x = torch.randn(8, 8)
    program = compile_graph(
        trace(lambda x: [(x @ x).softmax(1)[:, ::2], x.digamma()], [x]), Options()
    ).forward
    sizes = []
    for count in (5_000, 100_000, 100_000):
        for _ in range(count):
            program([x])
        sizes.append(resident_kibibytes())
    # A leak shows in both rounds. The kernel may at any time make a huge page, which shows in one.
    assert min(sizes[1] - sizes[0], sizes[2] - sizes[1]) < 1024


LARGE_RESULTS = """
import torch, fatwood
run = fatwood.compile(lambda x: x.sin())
torch.empty(1 << 22)  # Once it has unmapped a larger block, glibc keeps such results in its heap.
for extra in range(16):
    x = torch.randn((1 << 20) + 1001 * extra)
    run(x), run(x), run(x)
    print(len({run(x).data_ptr() for _ in range(20)}))
"""


def test_each_large_result_takes_the_place_of_the_last():
    places = [int(count) for count in run_python("-c", LARGE_RESULTS).stdout.split()]
    assert 16 <= sum(places) <= 18  # Now and then, a small block lands in the hole.


def test_a_rank_past_the_limit_is_refused_or_left_to_aten():
    x = torch.randn([1] * 15 + [2, 3])
    with pytest.raises(RuntimeError, match="more than 16 dimensions"):
        compiled(lambda x: x.sin(), fallback=False)(x)
    torch.testing.assert_close(compiled(lambda x: x.cos())(x), x.cos())
    assert fatwood.stats().fallbacks == {"aten.cos.default": 1}


def test_a_graph_past_the_limit_is_refused_before_any_work(monkeypatch):
    monkeypatch.setattr("fatwood._run.compiler.MAX_OPERATORS", 3)
    with pytest.raises(RuntimeError, match="at most 3"):
        compiled(lambda x: x.sin().cos().exp().log())(torch.ones(2))
