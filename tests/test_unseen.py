"""What PyTorch does round its dispatcher, or does otherwise while a call is being recorded."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import fatwood
from support import needs_torch


def assert_like_eager(function, calls, *, reason=None):
    """With a reason, the calls run as Python for it. Without, each but the first few is replayed."""
    run = fatwood.compile(function, strict=reason is None)
    for given in calls:
        assert_close(run(*given), function(*given), rtol=1e-4, atol=1e-4)
    stats = fatwood.stats()
    assert any(reason in found for found in stats.uncompiled) if reason is not None else stats.runs, stats


def _scores():
    return torch.randn(20, 3, 9).log_softmax(-1), torch.randint(1, 9, (3, 6))


def test_lengths_that_aten_copies_from_a_list():
    def loss(scores, targets):
        return F.ctc_loss(scores, targets, [20, 18, 20], [6, 4, 5])

    assert_like_eager(loss, [_scores() for _ in range(3)], reason="filled unseen")


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_lengths_in_tensors_are_read_at_every_call(dtype):
    calls = [
        (*_scores(), torch.randint(15, 21, (3,), dtype=dtype), torch.randint(2, 7, (3,))) for _ in range(4)
    ]
    assert_like_eager(F.ctc_loss, calls)


def test_packed_sequences_in_training():
    def packed(x, lengths):
        return rnn.pack_padded_sequence(x, lengths).data.cumsum(0).sin().sum()

    run = fatwood.compile(packed)
    for lengths in ([3, 2, 1], [3, 2, 1], [2, 2, 2], [4, 1, 1], [3, 3, 1]):
        x = torch.randn(4, 3, 2, requires_grad=True)
        assert_close(*[torch.autograd.grad(each(x, torch.tensor(lengths)), x) for each in (run, packed)])


READERS = {
    "tensor_split": lambda x, n: [part.sum(0) for part in x.tensor_split(n.flip(0))],
    "padding": lambda x, n: rnn.pad_packed_sequence(rnn.PackedSequence(x.flatten(0, 1)[:6], n)),
    "recurrence": lambda x, n, gru=nn.GRU(2, 2): gru(rnn.PackedSequence(x.flatten(0, 1)[:6], n))[1],  # noqa: B008
}


@pytest.mark.parametrize("name", READERS)
def test_integers_that_aten_reads_in_place(name):
    lengths = [[3, 2, 1], [3, 2, 1], [2, 2, 2], [4, 1, 1]]
    with torch.no_grad():
        calls = [(torch.randn(4, 3, 2), torch.tensor(n)) for n in lengths]
        assert_like_eager(READERS[name], calls, reason="unseen")


def _filled_in_parts(x, _n):
    whole = torch.empty(2, *x.shape)
    whole[0], whole[1] = x, x.sin()
    return whole


STILL_COMPILED = {
    "ignored_memory": lambda x, _: torch.baddbmm(torch.empty(4, 3, 3), x, x.mT, beta=0),
    "filled_in_parts": _filled_in_parts,
    "out": lambda x, _: torch.add(x, 1, out=torch.empty_like(x)),
    "descriptions": lambda x, n: (x[0, :, 0].type_as(n).view_as(n), x.to(n), n.new_tensor([1]), n.long()),
    "facts": lambda x, n: x * len(n) * n.element_size() * (x + 1).is_leaf * torch.result_type(x, n).itemsize,
}


@pytest.mark.parametrize("name", STILL_COMPILED)
def test_what_only_looks_like_it_stays_compiled(name):
    assert_like_eager(
        STILL_COMPILED[name], [(torch.randn(4, 3, 2), torch.randint(9, (3,))) for _ in range(3)]
    )


def _retaining(x):
    x = x.requires_grad_() * 1
    x.retain_grad()
    return x


FACTS = {
    "is_inference": (lambda x: x.is_inference(), torch.inference_mode()(torch.clone)),
    "of_a_view": (lambda x: torch.is_inference(x[0]), torch.inference_mode()(torch.clone)),
    "is_shared": (lambda x: x.is_shared(), torch.Tensor.share_memory_),
    "_is_view": (lambda x: x._is_view(), lambda x: x[:]),
    "_base": (lambda x: x[:]._base is x, lambda x: x[:]),
    "output_nr": (lambda x: x.output_nr, lambda x: torch.stack([x, x]).requires_grad_().unbind()[1]),
    "retains_grad": (lambda x: x.retains_grad, _retaining),
}


@pytest.mark.parametrize("name", FACTS)
def test_a_fact_of_a_tensor_that_no_guard_checks(name):
    read, change = FACTS[name]
    odd = change(torch.ones(3))
    usual = torch.ones(3, requires_grad=odd.requires_grad)
    assert read(odd) != read(usual)
    assert_like_eager(lambda x: x + (2 if read(x) else 3), [[usual], [usual], [odd]], reason="depends on")


@pytest.mark.parametrize("counts", [(0, 0, 2, 3), (1, 1, 0, 4, 5), (3, 4, 5, 0, 1, 0)])
def test_a_mask_that_selects_little_in_training(counts):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    def positives(x, mask):
        return model(x)[mask].square()

    run = fatwood.compile(positives)
    for count in counts:
        given = torch.randn(8, 4), torch.arange(8) < count
        found = [torch.autograd.grad(each(*given).sum(), model[0].weight) for each in (run, positives)]
        assert_close(*found, rtol=1e-4, atol=1e-4)
    assert fatwood.stats().runs


def _encoder(**options):
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
    return nn.TransformerEncoder(layer, 2, nn.LayerNorm(16), **options).eval()


def _padded(*lengths):
    return torch.randn(len(lengths), 4, 16), torch.arange(4) >= torch.tensor(lengths)[:, None]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("checks_mask", [True, False])
@pytest.mark.parametrize("is_refused_first", [False, True])
def test_an_encoder_gives_eagers_padded_rows(is_refused_first, checks_mask):
    model = _encoder(mask_check=checks_mask)

    def encode(x, padding):
        if is_refused_first:
            x.numpy()
        return model(x, src_key_padding_mask=padding)

    with torch.no_grad():
        assert_like_eager(encode, [_padded(3, 2), _padded(4, 1), _padded(2, 2)], reason="nested tensor")


@pytest.mark.parametrize("has_gradients", [False, True])
def test_an_encoder_that_keeps_its_padding_stays_compiled(has_gradients):
    model = _encoder(enable_nested_tensor=has_gradients)
    with torch.set_grad_enabled(has_gradients):
        assert_like_eager(lambda x, mask: model(x, src_key_padding_mask=mask), [_padded(3, 2), _padded(4, 1)])


def test_the_rest_of_a_refused_call_meets_only_the_users_own_modes():
    def modes(x):
        with torch.device("cpu"), FlopCounterMode(display=False) as counter:
            x.numpy()
            x @ x
            inside = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
        return *inside, counter.get_total_flops(), torch.overrides.has_torch_function((x,))

    assert_like_eager(modes, [[torch.ones(2, 2)]], reason="")


_inner = torch.compile(lambda x: x.sin() * 2, backend="eager", fullgraph=True)

INSIDE_DYNAMO = {
    "compile": lambda x: _inner(x + 1) * 3,
    "after_a_refusal": lambda x: _inner(x + float(x.numpy().sum())),
    "cond": lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)),
}


@needs_torch("2.6", "has not been tried with Dynamo inside a recording")
@pytest.mark.parametrize("name", INSIDE_DYNAMO)
def test_a_call_that_enters_dynamo_runs_as_it_does_in_eager(name):
    calls = [[torch.randn(1, 2, 16, 16) + sign] for sign in (1, -1, 1)]
    assert_like_eager(INSIDE_DYNAMO[name], calls, reason="")
