"""The filters of sampling, against transformers' processors."""

import math

import pytest
import torch
import transformers as hf

import fatwood
from fatwood._generation import filters
from support import assert_matches_eager, on_each_device, replay

FILL = -math.inf
TOP_K = [1, 50, 3000, 10**10]
TOP_P = [(0.9, 1), (0.3, 1), (0.05, 7), (0.0, 1), (0.999, 200_000)]
MIN_P = [(0.1, 1), (1.0, 1), (0.9, 20)]


def with_a_number(keep):
    return lambda scores, limit, *rest: keep(scores, scores.new_full((), limit, dtype=torch.float64), *rest)


keep_top_k, keep_top_p, keep_min_p = map(
    with_a_number, (filters.keep_top_k, filters.keep_top_p, filters.keep_min_p)
)


@pytest.fixture(autouse=True)
def _stable_sort_on_the_cpu(monkeypatch):
    """Top-p's sort is stable on CUDA. On the CPU it leaves the order of ties to the C++ library."""
    sort = torch.sort
    monkeypatch.setattr(torch, "sort", lambda x, **how: sort(x, **how, stable=x.is_cpu))


def scores_of(length, device):
    """A row of each kind. They come from bfloat16, as a model's do, so ties are common."""
    rows = torch.randn(12, length).bfloat16().float()
    rows[0] *= 4  # A few tokens hold most of the probability,
    rows[1] *= 0.125  # or nearly all are needed.
    rows[2] -= 100
    rows[3] = rows[3].round()
    rows[4] = 0.5
    rows[5, torch.rand(length) > 30 / length] = -math.inf
    rows[6, ::2] = torch.finfo(torch.float32).min
    rows[7] = rows[7].sort().values
    rows[8] = -math.inf
    rows[9, length // 2] = math.inf
    rows[10, length // 3] = math.nan
    rows[11] = math.nan
    return (rows / 0.7).to(device)


def all_filters(scores):
    return [
        *(keep_top_k(scores, k, FILL) for k in TOP_K),
        *(keep_top_p(scores, p, fewest, FILL) for p, fewest in TOP_P),
        *(keep_min_p(scores, p, fewest, FILL) for p, fewest in MIN_P),
    ]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_top_p(actual, scores, p, fewest):
    """The processor gets float64, since in float32 the error of a long row's sums can move the cutoff.

    A sum that is within one rounding of 1 - p may still go either way.
    """
    expected = hf.TopPLogitsWarper(p, FILL, fewest)(None, scores.double()).float()
    ordered, order = scores.sort(stable=True)
    is_close = (ordered.double().softmax(1).cumsum(1) - (1 - p)).abs() < 2**-24
    assert_same(actual.where(~is_close.scatter(1, order, is_close), expected), expected)


@on_each_device
@pytest.mark.parametrize("how", ["eager", "compiled"])
@pytest.mark.parametrize("length", [100, 50257, 128256])
def test_each_filter_gives_what_its_processor_does(length, how, device):
    scores = scores_of(length, device)
    results = iter(all_filters(scores) if how == "eager" else replay(all_filters, scores))
    assert fatwood.stats().runs == (how == "compiled")
    for k in TOP_K:
        assert_same(next(results), hf.TopKLogitsWarper(k, FILL)(None, scores))
    for p, fewest in TOP_P:
        assert_top_p(next(results), scores, p, fewest)
    for p, fewest in MIN_P:
        actual, expected = next(results), hf.MinPLogitsWarper(p, FILL, fewest)(None, scores)
        if fewest > 1:  # Among ties, `topk` may keep any.
            actual, expected = actual.sort().values, expected.sort().values
        assert_same(actual, expected)


@on_each_device
@pytest.mark.parametrize(("p", "kept"), [(0.9, 36), (0.5, 20), (0.3, 12), (0.25, 10), (1.0, 40)])
def test_a_sum_that_just_reaches_p_is_enough_and_later_ties_are_kept(p, kept, device):
    scores = torch.zeros(1, 40, device=device)
    expected = [[7.0] * (40 - kept) + [0.0] * kept]
    assert keep_top_p(scores, p, 1, 7.0).tolist() == expected
    assert replay(lambda x: keep_top_p(x, p, 1, 7.0), scores).tolist() == expected


@on_each_device
@pytest.mark.parametrize("length", [7, 50257, 131071])
def test_a_greedy_choice_takes_the_first_extreme(length, device):
    zeros = torch.zeros(2, length, device=device)
    zeros[0, ::2] = zeros[1, 1::2] = -0.0
    scores = torch.cat([scores_of(length, device), zeros])
    assert_matches_eager(lambda x: [x.argmax(1), x.argmin(1), x.bfloat16().argmax(0), x[:8].argmax()], scores)


class Sampler(torch.nn.Module):
    def forward(self, logits, noise):
        scores = keep_top_p(keep_top_k(logits.float() / 0.7, 50, FILL), 0.9, 1, FILL)
        return (scores.softmax(1) / noise).argmax(1)


def sampled_by_processors(logits, noise):
    processors = [hf.TemperatureLogitsWarper(0.7), hf.TopKLogitsWarper(50), hf.TopPLogitsWarper(0.9)]
    return (hf.LogitsProcessorList(processors)(None, logits.float()).softmax(1) / noise).argmax(1)


def logits_and_noise(rows, length, device, dtype=torch.bfloat16):
    logits = (2 * torch.randn(rows, length)).bfloat16()
    return logits.to(device, dtype), torch.empty(rows, length).exponential_().to(device)


@on_each_device
def test_the_same_tokens_are_sampled_at_any_size(device):
    sample = fatwood.compile(Sampler(), strict=True, fallback=False)
    for rows, length in [(1, 128256), (16, 50257), (33, 1001), (3, 40000)]:
        for _ in range(4):
            inputs, runs = logits_and_noise(rows, length, device), fatwood.stats().runs
            assert torch.equal(sample(*inputs), sampled_by_processors(*inputs))
        assert fatwood.stats().runs == runs + 1


@on_each_device
def test_a_setting_may_change_between_calls(device):
    run = fatwood.compile(
        lambda x, k, p: filters.keep_top_p(filters.keep_top_k(x, k, FILL), p, 1, FILL),
        strict=True,
        fallback=False,
    )
    scores = torch.randn(2, 300, device=device)
    for k, p in [(50, 0.9), (20, 0.9), (10, 0.5), (5, 0.7), (400, 1.0), (1, 0.0)]:
        expected = hf.TopPLogitsWarper(p)(None, hf.TopKLogitsWarper(k)(None, scores))
        assert_same(run(scores, *(scores.new_full((), x, dtype=torch.float64) for x in (k, p))), expected)
    assert (fatwood.stats().graphs, fatwood.stats().runs) == (1, 5)


@on_each_device
def test_an_exported_model_samples(device, tmp_path):
    rows = {0: torch.export.Dim("rows")}
    example = logits_and_noise(2, 20000, "cpu", torch.float32)
    fatwood.export(Sampler(), example, tmp_path / "model.fw", dynamic_shapes=(rows, rows))
    inputs = logits_and_noise(5, 20000, "cpu", torch.float32)
    tokens = fatwood.load(tmp_path / "model.fw", device=device)(*(x.numpy() for x in inputs))
    assert tokens.tolist() == sampled_by_processors(*inputs).tolist()
