"""One test for each statement of docs/numerics.md, in its order."""

import math

import pytest
import torch
import torch.nn.functional as F

from support import assert_matches_eager, compiled, needs_gpu, on_each_device

EXACT = {"rtol": 0, "atol": 0}
SPECIALS = [0.0, -0.0, 1.0, -1.5, math.inf, -math.inf, math.nan, 1e-40, 3e38]


@on_each_device
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_integers_and_booleans_are_exact(dtype, device):
    def program(x, y):
        return (
            x + y,
            x * y,
            -x,
            x.abs(),
            x // y,
            x % y,
            x >> 3,
            (x * y) > x,
            x.sum(),
            (x > y) + (x == 1),
            x**2,
        )

    limits = torch.iinfo(dtype)
    x = torch.tensor([limits.min, limits.max, 0, 1, 77, limits.max - 1], dtype=dtype, device=device)
    assert_matches_eager(program, x[:, None], x[x != 0], **EXACT)


@on_each_device
def test_nan_infinities_and_signed_zeros_are_eagers(device):
    def program(x, y):
        results = [
            x + y,
            x - y,
            x * y,
            x / y,
            -x,
            x * 0,
            x + 0,
            x.abs(),
            x.sqrt(),
            x.tanh(),
            x.trunc(),
            x.exp(),
            x.log(),
        ]
        return [(r.isnan(), r.isinf(), r == 0, r.signbit() & ~r.isnan()) for r in results]

    x = torch.tensor(SPECIALS, device=device)
    assert_matches_eager(program, x[:, None], x.clone(), check_stride=False)


@on_each_device
def test_a_scale_without_dimensions_does_not_overflow_a_half_type(device):
    def program(x, scale):
        return x * scale, scale * x, x * scale.long(), (x * 1e4) / scale, (x * 1e4) // scale

    x = torch.tensor([0.125, -0.5], dtype=torch.float16, device=device)
    assert_matches_eager(program, x, torch.tensor(65536.0))


def test_dtypes_are_eagers():
    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float64]
    tensors = [torch.ones(shape, dtype=dtype) for dtype in dtypes for shape in ((), (2,))]
    assert_matches_eager(lambda *xs: [(x * y, x > y) for x in xs for y in (*xs[::3], 2, 0.5)], *tensors)


def test_the_sign_of_a_tie_may_differ_but_not_its_value():
    assert compiled(torch.maximum)(torch.tensor([0.0, -0.0]), torch.tensor([-0.0, 0.0])).tolist() == [0, 0]


@on_each_device
def test_the_order_of_ties_is_eagers_unless_fallback_is_off(device):
    x = torch.randint(0, 3, (4, 50), device=device)
    assert_matches_eager(lambda x: (x.topk(7).indices, x.sort().indices), x, fallback=True)
    assert torch.equal(compiled(lambda x: x.sort().indices, fallback=False)(x), x.sort(stable=True).indices)


@on_each_device
def test_fused_half_arithmetic_may_avoid_an_overflow(device):
    x = torch.full((4,), 300, dtype=torch.float16, device=device)
    assert compiled(lambda x: x * x / x)(x).tolist() == [300] * 4


def test_a_constant_causal_mask_may_hide_a_nan():
    def attend(x):
        mask = torch.ones(8, 8, dtype=torch.bool).tril()
        return torch.nn.functional.scaled_dot_product_attention(x, x, x.nan_to_num(), mask)

    x = torch.randn(1, 1, 8, 8)
    expected = attend(x)
    x[..., -1, 0] = torch.nan
    torch.testing.assert_close(compiled(attend)(x)[..., :-1, :], expected[..., :-1, :])


def test_a_product_of_bfloat16_may_take_subnormals_as_zero():
    x = torch.tensor([2.0**-126, 2.0**-127]).repeat(16).diag().bfloat16()
    product = compiled(torch.mm, fallback=False)(x, torch.full((32, 32), 2.0**127).bfloat16())
    assert product[0::2].unique().tolist() == [2]
    assert product[1::2].unique().tolist() in ([0], [1])


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cast_that_the_user_wrote_rounds(dtype, device):
    assert_matches_eager(lambda x: x.to(dtype).float() - x, torch.randn(100, device=device), **EXACT)


@on_each_device
def test_a_comparison_sees_halves_rounded(device):
    x, y = torch.randn(2, 100, device=device).bfloat16()
    assert compiled(lambda x, y, product: x * y == product)(x, y, x * y).all()


@on_each_device
@pytest.mark.parametrize("length", [5, 3_000_001])
def test_the_error_of_a_sum_does_not_grow_with_its_length(length, device):
    run = compiled(torch.sum, dynamic=True)
    run(torch.ones(length, device=device))  # The length that it is traced with must not matter.
    x = torch.full((20_000_003,), 0.1, device=device)
    assert float(run(x)) == pytest.approx(float(x.double().sum()), rel=1e-4)


@on_each_device
def test_variance_is_unharmed_by_a_large_mean(device):
    x = torch.randn(3, 500, device=device) + 1e4
    torch.testing.assert_close(compiled(lambda x: x.var(1))(x), x.double().var(1).float(), rtol=1e-3, atol=0)


def test_no_result_depends_on_the_number_of_threads():
    def program(x, index):
        attended = F.scaled_dot_product_attention(*[x.view(1, 2, 1200, 50)] * 3)
        decoded = F.scaled_dot_product_attention(x.view(1, 2, -1, 40)[:, :, :3], *[x.view(1, 2, -1, 40)] * 2)
        products = x.T @ x, x[:1] @ x.T, x[:5] @ x.T, x[:3, :300] @ x[:, :397]
        return x.sum(), x.sum(0), *products, x.new_zeros(9, 400).index_add(0, index, x), attended, decoded

    run, inputs = compiled(program, fallback=False), (torch.randn(300, 400), torch.randint(0, 9, (300,)))
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(run(*inputs))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(results[1:], results[:1] * 2, **EXACT)


@on_each_device
def test_random_numbers_follow_pytorchs_generator(device):
    run, x = (
        compiled(lambda x: (torch.rand_like(x), torch.rand_like(x)), fallback=False),
        torch.ones(99, device=device),
    )
    torch.manual_seed(1)
    first, second = run(x), run(x)
    torch.manual_seed(1)
    torch.testing.assert_close(run(x), first, **EXACT)
    assert not torch.equal(first[0], first[1]) and not torch.equal(first[0], second[0])


@on_each_device
def test_random_numbers_have_their_distributions(device):
    def draw(x):
        shuffled = torch.randperm(1000, device=x.device)
        return (
            torch.rand_like(x),
            torch.randn_like(x),
            torch.randint_like(x, 2, 5),
            (x / 4).bernoulli(),
            x.clone().exponential_(2),
            shuffled,
        )

    *samples, shuffled = compiled(draw, fallback=False)(torch.ones(200_000, device=device))
    moments = [(0.5, 1 / 12), (0, 1), (3, 2 / 3), (0.25, 3 / 16), (0.5, 0.25)]
    for sample, expected in zip(samples, moments, strict=True):
        assert (float(sample.mean()), float(sample.var())) == pytest.approx(expected, abs=0.015)
    assert shuffled.sort().values.tolist() == list(range(1000)) != shuffled.tolist()


LOOKUPS = {
    "index": lambda x, i: x[i],
    "embedding": lambda x, i: F.embedding(i, x),
    "index_select": lambda x, i: x.index_select(0, i),
    "select_columns": lambda x, i: x.index_select(1, i),
    "add_to_vector": lambda x, i: x[0].index_add(0, i, x[0, :2]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "take": lambda x, i: x[0].take(i),
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "scatter_add": lambda x, i: x.scatter_add(0, i[:, None], x),
    "index_put": lambda x, i: x.index_put((i,), x[0]),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], i),
}


@pytest.mark.parametrize("bad", [4, -5, 2**40])
@pytest.mark.parametrize("name", LOOKUPS)
def test_on_the_cpu_a_bad_index_raises_what_eager_raises(name, bad):
    run, x = compiled(LOOKUPS[name]), torch.randn(4, 4)
    with pytest.raises((IndexError, RuntimeError)) as eager:
        LOOKUPS[name](x, torch.tensor([0, bad]))
    with pytest.raises(eager.type, match=r"index out of .*test_numerics\.py"):
        run(x, torch.tensor([0, bad]))
    torch.testing.assert_close(run(x, torch.tensor([0, 3])), LOOKUPS[name](x, torch.tensor([0, 3])))


@needs_gpu
@pytest.mark.parametrize("name", LOOKUPS)
def test_on_cuda_a_bad_index_raises_by_the_next_call_and_spoils_nothing(name):
    run, x = compiled(LOOKUPS[name]), torch.randn(4, 4, device="cuda")
    good, bad = torch.tensor([[0, 3], [0, 2**40]], device="cuda")
    with pytest.raises(IndexError):
        run(x, bad)
        torch.cuda.synchronize()
        run(x, good)
    torch.testing.assert_close(run(x, good), LOOKUPS[name](x, good))


@on_each_device
def test_a_write_with_a_bad_index_changes_nothing(device):
    run, cache = compiled(lambda cache, i, x: cache.index_copy_(0, i, x)), torch.zeros(4, 8, device=device)
    with pytest.raises(IndexError):
        run(cache, torch.tensor([1, 9], device=device), torch.ones(2, 8, device=device))
        cache.cpu()
        compiled(torch.neg)(cache)
    assert not cache.any()


def test_dividing_integers_by_zero_raises_on_the_cpu():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(lambda x, y: x // y)(torch.tensor([1, 2]), torch.tensor([1, 0]))


@pytest.mark.parametrize("extreme", [torch.max, torch.min, lambda x: x.max(0), lambda x: x.min(0)])
def test_an_extreme_of_no_elements_raises(extreme):
    with pytest.raises((IndexError, RuntimeError), match="Expected reduction dim"):
        compiled(lambda x: extreme(x + 1))(torch.ones(0, 3))
