"""Sizes that depend on data: one recording serves every count, and 0 and 1 too unless an operator minds."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torchvision import ops

import fatwood
from fatwood._capture.record import masks
from support import mostly_swept, on_each_device

ROWS, CLOSE = 7, {"rtol": 1e-4, "atol": 1e-5, "equal_nan": True}


def outcome(function, x, mask):
    """The results and the gradient, or else the class of the error."""
    try:
        results = function(x, mask)
    except (IndexError, RuntimeError, ValueError, ZeroDivisionError) as error:
        assert not isinstance(error, fatwood.UnsupportedError)
        return torch.tensor(len(type(error).__name__))
    results = list(results) if isinstance(results, tuple) else [results]
    loss = sum(y.sin().sum() for y in results if isinstance(y, torch.Tensor) and y.requires_grad)
    return results, torch.autograd.grad(loss, x) if isinstance(loss, torch.Tensor) else ()


def assert_like_eager(function, counts, device, *, has_gradients=False, **options):
    run = fatwood.compile(function, strict=True, **options)
    for count in counts:
        x = torch.randn(ROWS, 4, device=device, requires_grad=has_gradients)
        mask = (torch.randperm(ROWS) < count).to(device)
        assert_close(outcome(run, x, mask), outcome(function, x, mask), **CLOSE)
    return fatwood.stats()


def written_back(x, mask):
    y = x.clone()
    y[mask] = x[mask].exp()
    y[mask] += 1
    return y


def after_a_write_to_the_mask(x, mask):
    first = x.detach()[own := mask.clone()]
    own[0] = True
    return first, x[own]


def through_layers(x, mask):
    hidden = F.gelu(F.linear(F.layer_norm(x[mask], (4,)), x[:4], x[4]))
    return F.cross_entropy(hidden, mask.long()[mask]), hidden.softmax(1).topk(2)[0], hidden.T @ hidden


FOR_ANY_COUNT = {
    "rows": lambda x, mask: x[mask] * 2,
    "columns": lambda x, mask: x.T[:, mask].contiguous(),
    "elements": lambda x, mask: (x[mask[:, None] & (x > 0)], x[:, 0].masked_select(mask)),
    "places": lambda x, mask: (
        (mask[:, None] & (x > 0)).nonzero(),
        mask.nonzero().squeeze(1),
        *torch.where(mask),
    ),
    "totals": lambda x, mask: (x[mask].sum(), x[mask].mean(0), (x[mask] > 0).any(), x[mask].amax(1)),
    "along": lambda x, mask: (x[mask].cumsum(0), x[mask].softmax(0), x[mask].sort(0)[0], x[mask].flip(0)),
    "joined": lambda x, mask: (
        torch.cat([x[mask], x, x[~mask]]),
        torch.stack([x[mask], -x[mask]]).view(-1, 4),
    ),
    "twice": lambda x, mask: (rows := x[mask])[rows[:, 0] > 0][:, 1:],
    "sizes": lambda x, mask: (x.new_ones(len(x[mask])), x[: x[mask].shape[0]] * 2, x[mask].numel() + 1),
    "written_back": written_back,
    "after_a_write_to_the_mask": after_a_write_to_the_mask,
    "through_layers": through_layers,
}


@on_each_device
@pytest.mark.parametrize("has_gradients", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("first", mostly_swept([0, 1, 3], 0))
@pytest.mark.parametrize("name", mostly_swept(FOR_ANY_COUNT, "elements", "written_back", "through_layers"))
def test_one_plan_serves_every_count(name, first, has_gradients, device):
    counts = [first, 3, 0, 1, 2, ROWS, 5]
    stats = assert_like_eager(FOR_ANY_COUNT[name], counts, device, has_gradients=has_gradients)
    assert (stats.recordings, stats.uncompiled) == (1, {})
    assert stats.runs >= len(counts) - 1
    assert not any("index" in name or "nonzero" in name for name in stats.fallbacks)


def changed_copy(x, mask):
    rows = x[mask]
    rows.T.contiguous().add_(1)
    return rows


SPECIAL = {
    "squeeze": lambda x, mask: (x[mask].squeeze(), mask.nonzero().squeeze()),
    "squeeze_of_it": lambda x, mask: x[mask].squeeze(0),
    "first_two": lambda x, mask: x[mask][:2] * 1,
    "rest": lambda x, mask: x[mask][1:] * 1,
    "from_the_end": lambda x, mask: x[-len(x[mask]) :] * 1,
    "second": lambda x, mask: x[mask][1] * 1,
    "gathered": lambda x, mask: x[mask][mask.new_zeros(2).long()],
    "gathered_from_rows": lambda x, mask: x[mask].gather(1, mask.new_zeros(2, 1).long()),
    "scattered_rows": lambda x, mask: x.scatter(0, mask.new_zeros(1, 4).long(), x[mask].detach()),
    "classes": lambda x, mask: F.cross_entropy(x[mask].T, mask.new_zeros(4).long()),
    "added_rows": lambda x, mask: x.index_add(0, mask.new_zeros(3).long(), x[mask]),
    "identity": lambda x, mask: (rows := x[mask].T) * (rows.contiguous() is rows),
    "contiguity": lambda x, mask: x[mask] * x[mask].T.is_contiguous(),
    "largest": lambda x, mask: x[mask].amax(0),
    "ambiguous": lambda x, mask: (rows := x[mask]).view(rows.shape[0], -1),
    "broadcast": lambda x, mask: x[mask] + x[:3],
    "branch": lambda x, mask: x[mask].sum() / max(len(x[mask]), 1) if x[mask].numel() else x.sum(),
    "changed_copy": changed_copy,
}


@pytest.mark.parametrize("counts", mostly_swept([(3, 0, 1), (0, 1, 3)], (3, 0, 1)))
@pytest.mark.parametrize("name", SPECIAL)
def test_a_count_that_is_treated_specially_is_not_taken_for_another(name, counts):
    assert assert_like_eager(SPECIAL[name], counts * 2, "cpu", has_gradients=not counts[0]).runs


def test_a_write_to_rows_that_only_overlap_later_raises_then():
    assert_like_eager(lambda x, mask: x[:1].clone().expand(len(x[mask]), 4).add_(1), [1, 0, 4], "cpu")


@on_each_device
def test_a_mask_needs_no_step_of_aten(device):
    assert assert_like_eager(written_back, [3, 0, 5], device, has_gradients=True, fallback=False).runs >= 4


@on_each_device
def test_a_long_mask_is_listed_by_aten(device, monkeypatch):
    monkeypatch.setattr(masks, "LONGEST_OWN", 2)
    stats = assert_like_eager(FOR_ANY_COUNT["elements"], [1, 3, 0, 5] * 3, device)
    assert (stats.recordings, stats.fallbacks, stats.library_calls["aten.nonzero.default"]) == (1, {}, 2)


READS = {
    "item": lambda x, mask: x[: mask.sum().item()] * 2,
    "int": lambda x, mask: x.new_zeros(int(mask.sum()) + 1, 4).index_add(0, mask.cumsum(0), x),
    "bound": lambda x, mask: x[: mask.sum()] * 2,
    "returned": lambda x, mask: (x * (count := int(mask.sum())), count - 3),
    "list": lambda x, mask: tuple(
        part.sum(0) for part in x.split(torch.stack([mask.sum(), (~mask).sum()]).tolist())
    ),
    "unique": lambda x, mask: (x[mask] * 2).detach().long().unique(return_inverse=True, return_counts=True),
}


@on_each_device
@pytest.mark.parametrize("name", mostly_swept(READS, "int", "list"))
def test_an_int_that_is_read_from_a_tensor_becomes_a_symbol(name, device):
    counts = [2, 3, 4, 5, 2, 4] + [0, 1, ROWS] * (name != "list")
    stats = assert_like_eager(READS[name], counts, device, has_gradients=True)
    assert stats.recordings <= 2


def test_an_int_that_python_needs_as_it_is_still_ends_the_recordings():
    def function(x, count):
        return sum(x[n] for n in range(int(count)))

    run, x = fatwood.compile(function), torch.randn(ROWS)
    for count in map(torch.tensor, range(2, ROWS)):
        assert_close(run(x, count), function(x, count))
    assert fatwood.stats().recordings == 3
    assert "changes from call to call" in next(iter(fatwood.stats().uncompiled))


class Experts(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.gate, self.experts = nn.Linear(4, count), nn.ModuleList(nn.Linear(4, 4) for _ in range(count))

    def forward(self, x, _mask):
        weights, choices = self.gate(x).softmax(1).topk(2)
        total = torch.zeros_like(x)
        for n, expert in enumerate(self.experts):
            rows, ranks = torch.where(choices == n)
            total.index_add_(0, rows, F.silu(expert(x[rows])) * weights[rows, ranks, None])
        return total


@on_each_device
def test_experts_that_loop_over_their_tokens_are_trained_by_one_recording(device):
    model = Experts(6).to(device)
    run = fatwood.compile(model, strict=True)
    for _ in range(12):
        x = torch.randn(4, 4, device=device)
        found = [torch.autograd.grad(f(x, None).square().sum(), [*model.parameters()]) for f in (run, model)]
        assert_close(*found, **CLOSE)
    assert (fatwood.stats().recordings, fatwood.stats().fallbacks) == (1, {})


@on_each_device
def test_a_detector_keeps_one_plan_for_any_number_of_boxes(device):
    def detect(x, mask):
        corners, scores = x[mask, :2], x[mask, 2].sigmoid()
        boxes = torch.cat([corners, corners + 2], 1)
        kept = ops.nms(boxes, scores, 0.3)
        return boxes[kept].clamp(min=0), scores[kept]

    assert assert_like_eager(detect, [4, 0, 7, 1, 2, 6], device).recordings == 1


OF_A_COUNT = {
    "cancelled": lambda n: 4 * n // n + n % n,
    "least": lambda n: torch.sym_min(n, 1) + torch.sym_min(1.5, n),
    "greatest": lambda n: torch.sym_max(n, 2) + torch.sym_max(n, 1.5),
}


@pytest.mark.parametrize("name", OF_A_COUNT)
def test_arithmetic_does_not_take_a_count_to_be_at_least_two(name):
    stats = assert_like_eager(lambda x, mask: x * OF_A_COUNT[name](x[mask].shape[0]), (4, 3, 1, 0, 5), "cpu")
    assert stats.runs >= 2


def test_a_count_may_first_be_used_in_a_sum():
    def padded(x, mask):
        return x.new_ones(int(mask.sum()) + 2, 3).cumsum(0)[None] * x[0, 0]

    assert assert_like_eager(padded, (4, 3, 5, 2, 6), "cpu").runs == 3
