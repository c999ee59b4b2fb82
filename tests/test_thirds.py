"""Float32 matmuls on tensor cores, whose errors against float64 must be no larger than cuBLAS's."""

import pytest
import torch

import fatwood
from support import CALLS_BEFORE_A_GRAPH, graphs_for_short_plans, needs_gpu, needs_hopper, relative_error
from test_tiled import laid_out, launched

pytestmark = [needs_gpu, needs_hopper("only sm_90 takes this way by default")]

# Rows, depth and columns. The last two are cut along the depth.
SIZES = [(70_000, 100, 120), (20_001, 257, 131), (2048, 4096, 1024), (256, 50_001, 100), (72, 200_000, 40)]


def own_matmul(a, b):
    run = fatwood.compile(lambda a, b: a @ b, strict=True)
    run(a, b), run(a, b)
    assert "fw_matmul" in launched(lambda: run(a, b))[1]
    return run


def normal(*shape):
    return torch.randn(shape, device="cuda")


DRAWS = {
    "normal": normal,
    "positive": lambda *shape: torch.rand(shape, device="cuda"),
    "alike": lambda *shape: 1 + normal(*shape) / 1000,
    "spread": lambda *shape: normal(*shape) * (3 * normal(*shape)).exp(),
    "sparse": lambda *shape: normal(*shape).relu(),
}


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("layouts", range(4))
def test_errors_are_no_larger_than_the_librarys(sizes, layouts):
    """Where a few products outweigh the rest, both are at about one rounding of each result."""
    rows, depth, columns = sizes
    a, b = (
        laid_out(normal(rows, depth), layouts & 1, 0),
        laid_out(normal(depth, columns), layouts & 2, 3 * (layouts & 1)),
    )
    run = own_matmul(a, b)
    for name, draw in DRAWS.items():
        a.copy_(draw(rows, depth)), b.copy_(draw(depth, columns))
        exact, magnitudes = a.double() @ b.double(), a.double().abs() @ b.double().abs()
        ours, theirs = ((x - exact).abs() for x in (run(a, b), a @ b))
        worst = [(x / magnitudes.clamp(min=1e-300)).max() for x in (ours, theirs)]
        assert ours.norm() <= max(theirs.norm(), 2**-24 * exact.norm()), name
        assert worst[0] <= worst[1], name


def test_subnormal_results_are_those_of_ordinary_multiplications():
    """The library may add them in another order."""
    a, b = normal(20_000, 256) * 2.0**-68, normal(256, 256) * 2.0**-68
    exact = a.double() @ b.double()
    assert (own_matmul(a, b)(a, b) - exact).norm() <= 1.01 * (a @ b - exact).norm()


def test_what_is_exact_in_the_library_stays_so():
    a, picks = (
        normal(20_000, 256) * (20 * normal(20_000, 256)).clamp(-60, 60).exp(),
        torch.eye(256, device="cuda").flip(0),
    )
    run = own_matmul(a, picks)
    assert torch.equal(run(a, picks), a.flip(1))
    scales = picks * normal(256)
    assert (
        run(a, scales) != a @ scales
    ).float().mean() < 0.1  # A lone product is nearly always rounded alike.
    assert relative_error(run(a, scales), a.double() @ scales.double()) < 2**-24
    a, b = (torch.randint(-255, 256, x.shape, device="cuda").float() for x in (a, picks))
    assert torch.equal(run(a, b).double(), a.double() @ b.double())


@pytest.mark.parametrize("sizes", [SIZES[0], SIZES[3]])
@pytest.mark.parametrize("odd", [torch.inf, -torch.inf, torch.nan, 3.4e38, 1.2345e-36, 1.2345e-42])
@pytest.mark.parametrize("side", range(2))
def test_numbers_that_have_no_thirds(sizes, odd, side):
    rows, depth, columns = sizes
    a, b = normal(rows, depth), normal(depth, columns)
    run = own_matmul(a, b)
    own, other = (a, b) if side else (b.mT, a.mT)
    own[7], other[5, 3] = 0, 0
    own[7, 5] = odd
    other[5] *= 1e30 if abs(odd) < 1 else 0.1
    found, expected = run(a, b), a.double() @ b.double()
    found, expected = (found, expected) if side else (found.mT, expected.mT)
    torch.testing.assert_close(found[7].double(), expected[7], rtol=1e-7, atol=0, equal_nan=True)
    assert relative_error(found[8:], expected[8:]) < 1e-6


def test_a_layer_and_its_gradients_at_changing_sizes():
    layers = torch.nn.ModuleList(torch.nn.Linear(128, 256) for _ in range(2)).cuda()

    def loss(x):
        return (layers[0](x) + layers[1](x.sin())).tanh().square().sum()

    run = fatwood.compile(loss, strict=True)
    with graphs_for_short_plans():
        for rows in [30_000] * 2 + [30_001] * CALLS_BEFORE_A_GRAPH + [41_234, 30_001, 9000, 40]:
            inputs = [normal(rows, 128).requires_grad_(), *layers.parameters()]
            found, expected = (torch.autograd.grad(f(inputs[0]), inputs) for f in (run, loss))
            assert max(map(relative_error, found, expected)) < 3e-6
        x = normal(30_001, 128).requires_grad_()
        names = launched(lambda: run(x).backward())[1]
    assert "fw_add_batches" in names
    assert not any("gemm" in name for name in names)


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_relu_in_training_takes_eagers_side(is_whole):
    """Each sum cancels but for its rounding, so the side shows in which order it was added."""
    half = normal(256, 64)
    weight = torch.cat([half, -half], 1).requires_grad_()
    x = normal(40_000, 64).repeat(1, 2)

    def loss(x):
        return (x @ weight.mT).relu().sum()

    def step(x, loss=loss):
        weight.grad = None
        loss(x).backward()

    step(x)
    expected = weight.grad
    compiled = fatwood.compile(step if is_whole else loss, strict=True)
    run = (lambda: compiled(x)) if is_whole else (lambda: step(x, compiled))
    run(), run()
    names = launched(run)[1]
    assert names.count("fw_matmul") == 1  # The weight's gradient.
    assert relative_error(weight.grad, expected) < 1e-5
