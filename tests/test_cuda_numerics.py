"""The settings that change numerics on a GPU, and kernels at the limits of one."""

import contextlib

import pytest
import torch
from torch.nn.functional import gelu, linear
from torch.testing import assert_close

import fatwood
from support import CALLS_BEFORE_A_GRAPH, compiled, needs_gpu, on_each_front_end, relative_error, replay

pytestmark = [needs_gpu]


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def tf32():
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


SCATTERS = {
    "elements": lambda x, at, v: x.scatter_add(0, at, v),
    "a few rows of an input": lambda x, at, v: x.index_add_(0, at[:4096, 0], v[:4096]),
    "two indices": lambda x, at, v: x.index_put((at, at.flip(0)), v, accumulate=True),
    "products": lambda x, at, v: x.scatter_reduce(0, at, 1 + v / 512, "prod"),
    "plain writes": lambda x, at, v: x.scatter(0, at, v),
    "plain rows": lambda x, at, v: x.index_copy_(0, at[:, 0], v),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_scatters_are_repeatable_once_that_is_asked_for(name):
    x, v = torch.randn(1 << 15, 8, device="cuda"), torch.randn(1 << 16, 8, device="cuda")
    at, run = torch.randint(8, v.shape, device="cuda"), compiled(SCATTERS[name], fallback=False)
    run(x.clone(), at, v)
    with deterministic():
        results = [run(x.clone(), at, v) for _ in range(CALLS_BEFORE_A_GRAPH)]
        expected = SCATTERS[name](x.cpu(), at.cpu(), v.cpu())  # Otherwise its own threads race.
    assert all(torch.equal(result, results[0]) for result in results)
    assert_close(results[0].cpu(), expected, rtol=1e-3, atol=1e-2)


def test_a_backward_half_follows_the_mode_in_which_it_runs():
    """Under the backend, AOTAutograd itself refuses this."""
    x, v = torch.randn(8, 8, device="cuda", requires_grad=True), torch.randn(1 << 16, 8, device="cuda")
    at, run = torch.randint(8, v.shape, device="cuda"), fatwood.compile(lambda x, at: x.gather(0, at))
    for _ in range(3):
        torch.autograd.grad(run(x, at), x, v)
    outputs = [run(x, at) for _ in range(4)]
    with deterministic():
        gradients = [torch.autograd.grad(output, x, v)[0] for output in outputs]
    assert all(torch.equal(gradient, gradients[0]) for gradient in gradients)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sizes", [(8, 256, 4096), (32, 1024, 4096), (128, 768, 768)])
def test_deterministic_products_do_not_depend_on_where_weights_lie(sizes, dtype):
    rows, width, depth = sizes
    both = torch.randn(2, width, depth, device="cuda", dtype=dtype)
    swapped, x = both.flip(0), torch.randn(rows, depth, device="cuda", dtype=dtype)
    run = compiled(lambda x, a, b: linear(x, a) * linear(x, b))
    with deterministic():
        assert torch.equal(run(x, both[0], both[1]), run(x, swapped[1], swapped[0]))


@on_each_front_end
def test_tf32_is_used_only_while_it_is_allowed(compile):
    def function(x):
        for _ in range(4):
            x = (x @ weight).sin()
        return x

    weight, x = (
        torch.randn(512, 512, device="cuda") / 32,
        torch.randn(512, 512, device="cuda", requires_grad=True),
    )
    run, exact = compile(function), function(x)
    with tf32():
        for _ in range(CALLS_BEFORE_A_GRAPH):
            rough = run(x)
            rough.sum().backward()
    assert relative_error(rough, exact) > 1e-5 or torch.cuda.get_device_capability() < (8, 0)
    for _ in range(CALLS_BEFORE_A_GRAPH):
        assert relative_error(run(x), exact) < 1e-5


def test_a_backward_half_uses_no_tf32_once_that_is_turned_off():
    weight, x = torch.randn(512, 512, device="cuda"), torch.randn(512, 512, device="cuda", requires_grad=True)
    with tf32():
        y = compiled(lambda x: x @ weight)(x)
    assert relative_error(torch.autograd.grad(y, x, weight)[0], weight @ weight.T) < 1e-5


@pytest.mark.parametrize("mode", [None, "max-autotune"])
def test_many_reductions_share_one_blocks_memory(mode):
    def function(x):
        return *x.max(0), x.argmax(0), x.amin(0), x.mean(0), (x > 0).sum(0)

    x, run = (
        torch.randn(16, 4096, device="cuda").bfloat16(),
        fatwood.compile(function, mode=mode, strict=True),
    )
    assert_close([run(x) for _ in range(3)][-1], function(x), rtol=1e-2, atol=1e-2)
    assert fatwood.stats().runs


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_cublaslt_has_a_kernel_for_odd_sizes_and_addresses(dtype):
    def function(x, weight, bias):
        return gelu(linear(x, weight, bias), approximate="tanh")

    for rows, depth, width, shift in (
        (5, 7, 3, 0),
        (33, 64, 65, 1),
        (300, 129, 257, 3),
        (65535 * 64 + 8, 8, 8, 0),
    ):
        given = [
            (torch.randn(torch.Size(sizes).numel() + shift, device="cuda", dtype=dtype) / 3)[shift:].view(
                sizes
            )
            for sizes in ((rows, depth), (width, depth), (width,))
        ]
        assert_close(replay(function, *given), function(*given), rtol=0, atol=0.1)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="this machine has no second GPU")
def test_a_plan_over_two_gpus():
    x = torch.randn(64, device="cuda:0")
    assert_close(replay(lambda x: x.sin().to("cuda:1").cos(), x).cpu(), x.sin().cos().cpu())
