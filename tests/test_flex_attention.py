"""`flex_attention` under both front ends, against float64."""

import math
import re
import threading

import pytest
import torch

import fatwood
from support import (
    compiled,
    gpu_architecture,
    needs_gpu,
    needs_torch,
    on_each_device,
    on_each_front_end,
    relative_error,
)

flex = pytest.importorskip("torch.nn.attention.flex_attention")
flex_attention = flex.flex_attention

pytestmark = [
    needs_torch("2.6", "has no flex attention for the CPU"),
    pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated"),
]

BOUNDS = {torch.float32: 1e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}
DTYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}
BATCH, HEADS = 2, 4


def operands(device, queries, keys, width=32, groups=HEADS, dtype=None):
    shapes = [(BATCH, queries, HEADS, width), *[(BATCH, keys, groups, width)] * 2]
    return [torch.randn(shape, device=device).to(dtype or DTYPES[device]).transpose(1, 2) for shape in shapes]


def points(query, key):
    sizes = (*query.shape[:3], key.shape[2])
    return torch.meshgrid(*(torch.arange(size, device=query.device) for size in sizes), indexing="ij")


def exactly(query, key, value, score=None, mask=None):
    """The result and its log-sum-exp. The functions must broadcast."""
    key, value = (x.double().repeat_interleave(HEADS // x.shape[1], 1) for x in (key, value))
    scores = query.double() @ key.mT / math.sqrt(query.shape[3])
    scores = score(scores, *points(query, key)) if score else scores
    scores = scores.masked_fill(~mask(*points(query, key)), -math.inf) if mask else scores
    return scores.softmax(-1).nan_to_num() @ value, scores.logsumexp(-1)


def functions(name, device, queries, keys):
    """A score function and a mask, either of which may be None."""
    documents = (torch.arange(max(queries, keys), device=device) // 150).int()
    slopes = 2 ** -torch.arange(3.0, 3 + HEADS, device=device)
    table = torch.randn(HEADS, 41, device=device)
    dense = torch.randn(HEADS, queries, keys, device=device).to(DTYPES[device])
    lengths = torch.tensor([keys // 2, 0], device=device)
    return {
        "plain": (None, None),
        "causal": (None, lambda _b, _h, q, k: q >= k),
        "window": (None, lambda _b, _h, q, k: (q >= k) & (q - k < 70)),
        "document": (None, lambda _b, _h, q, k: documents[q] == documents[k]),
        "padding": (None, lambda b, _h, _q, k: k < lengths[b]),
        "of each head": (None, lambda _b, h, q, k: (q - k).abs() < 60 * h),
        "alibi": (lambda s, _b, h, q, k: s + slopes[h] * (k - q), lambda _b, _h, q, k: q >= k),
        "relative": (lambda s, _b, h, q, k: s + table[h, (k - q).clamp(-20, 20) + 20], None),
        "dense": (lambda s, _b, h, q, k: s + dense[h, q, k], None),
        "soft cap": (lambda s, *_: 2 * torch.tanh(s / 2), None),
        "hiding": (lambda s, _b, _h, q, k: torch.where(q > k, s, -math.inf), None),
    }[name]


def block_mask_of(mask, query, key, **options):
    lengths = query.shape[2], key.shape[2]
    return mask and flex.create_block_mask(mask, BATCH, HEADS, *lengths, device=query.device, **options)


def strictly(compile, function):
    return compile(function, fallback=False, **({"strict": True} if compile is fatwood.compile else {}))


def twice(run, *args):
    """The result of the second call, which must come from a plan."""
    run(*args)
    runs = fatwood.stats().runs
    result = run(*args)
    assert fatwood.stats().runs > runs
    return result


def assert_stores_no_scores(dump, queries, keys):
    steps = [line for line in dump.splitlines() if line.startswith("step ")]
    assert sum(" flex_attention " in step for step in steps) == 1
    assert not any(" matmul " in step or f"[{queries * keys}" in step for step in steps)
    assert int(re.findall(r"largest buffer: (\d+)", dump)[-1]) < BATCH * HEADS * queries * keys


NAMES = ["plain", "causal", "window", "document", "padding", "of each head"]
NAMES += ["alibi", "relative", "dense", "soft cap", "hiding"]


def check_function(name, compile, device, monkeypatch, capfd):
    queries, keys = 300, 333
    inputs = operands(device, queries, keys, groups=2)
    score, mask = functions(name, device, queries, keys)

    def attend(query, key, value, block_mask):
        return flex_attention(query, key, value, score, block_mask, enable_gqa=True)

    monkeypatch.setenv("FATWOOD_DUMP", "1")
    found = twice(strictly(compile, attend), *inputs, block_mask_of(mask, *inputs[:2]))
    assert relative_error(found, exactly(*inputs, score, mask)[0]) < BOUNDS[found.dtype]
    assert found.stride() == inputs[0].stride()
    assert_stores_no_scores(capfd.readouterr().err, queries, keys)


@on_each_device
@pytest.mark.parametrize("name", NAMES)
def test_functions_run_inside_the_kernel(name, device, monkeypatch, capfd):
    check_function(name, fatwood.compile, device, monkeypatch, capfd)


@on_each_device
@pytest.mark.parametrize("name", ["plain", "document", "alibi"])
def test_the_backend_does_the_same(name, device, monkeypatch, capfd):
    check_function(name, compiled, device, monkeypatch, capfd)


@on_each_device
@on_each_front_end
def test_the_log_sum_exp(compile, device):
    inputs = operands(device, 140, 200)
    score, mask = functions("soft cap", device, 140, 200)[0], functions("padding", device, 140, 200)[1]
    block_mask = block_mask_of(mask, *inputs[:2])
    run = strictly(compile, lambda *inputs: flex_attention(*inputs, score, block_mask, return_lse=True))
    (out, log_sum), expected = twice(run, *inputs), exactly(*inputs, score, mask)
    assert relative_error(out, expected[0]) < BOUNDS[out.dtype]
    torch.testing.assert_close(log_sum, expected[1].float())


@needs_gpu
def test_the_log_sum_exp_of_heads_that_take_two_launches():
    if gpu_architecture() != 90:
        pytest.skip("only the kernel for sm_90 takes heads wider than 256")
    inputs = operands("cuda", 140, 200, width=328)
    run = strictly(fatwood.compile, lambda *inputs: flex_attention(*inputs, return_lse=True))
    (out, log_sum), expected = twice(run, *inputs), exactly(*inputs)
    assert relative_error(out, expected[0]) < BOUNDS[out.dtype]
    assert relative_error(log_sum, expected[1]) < BOUNDS[torch.float32]


@on_each_device
@pytest.mark.parametrize("side", [128, 64, (32, 256)])
def test_blocks_count_as_they_do_under_inductor(side, device):
    """Eager ignores them. A block that is not listed is hidden, and the mask is not asked in a full one."""
    inputs = operands(device, 300, 400)
    side = side if isinstance(side, tuple) else (side, side)
    states = torch.randint(3, (1, HEADS, -(-300 // side[0]), -(-400 // side[1])), device=device)
    lists = [((states == n).sum(-1).int(), (states != n).int().argsort(-1).int()) for n in (1, 2)]
    block_mask = flex.BlockMask.from_kv_blocks(
        *lists[0], *lists[1], side, lambda _b, _h, q, k: (q + k) % 3 == 0, seq_lengths=(300, 400)
    )

    def mask(_b, h, q, k):
        state = states[0, h, q // side[0], k // side[1]]
        return (state == 2) | ((state == 1) & ((q + k) % 3 == 0))

    run = strictly(fatwood.compile, flex_attention)
    for _ in range(2):
        found = run(*inputs, block_mask=block_mask)
        assert relative_error(found, exactly(*inputs, None, mask)[0]) < BOUNDS[found.dtype]
    assert fatwood.stats().runs == 1


@on_each_device
@pytest.mark.parametrize("name", ["window", "alibi"])
def test_a_few_queries(name, device):
    inputs = operands(device, 3, 900, groups=1)
    score, mask = functions(name, device, 3, 900)

    def later(b, h, q, k):
        return mask(b, h, q + 600, k)

    block_mask = block_mask_of(later, *inputs[:2])
    run = strictly(fatwood.compile, lambda *x: flex_attention(*x, score, block_mask, enable_gqa=True))
    found = twice(run, *inputs)
    assert relative_error(found, exactly(*inputs, score, later)[0]) < BOUNDS[found.dtype]


@on_each_device
@on_each_front_end
def test_lengths_become_symbolic(compile, device):
    score, mask = functions("alibi", device, 1, 1)
    run = strictly(compile, lambda *x: flex_attention(*x[:3], score, x[3]))
    for length in (260, 260, 300, 300, 390, 515, 417):
        inputs = operands(device, length, length)
        runs = fatwood.stats().runs
        found = run(*inputs, block_mask_of(mask, *inputs[:2]))
        assert relative_error(found, exactly(*inputs, score, mask)[0]) < BOUNDS[found.dtype]
    assert fatwood.stats().runs > runs


def test_what_the_functions_capture_is_guarded_or_read_anew():
    inputs = operands("cpu", 40, 50)
    state = {"cap": 2, "table": torch.randn(HEADS, 50)}

    def score(s, _b, h, _q, k):
        return s.clamp(max=state["cap"]) + state["table"][h][k]

    def attend(block_mask):
        return flex_attention(*inputs, score, block_mask)

    run = strictly(fatwood.compile, attend)
    block_mask = block_mask_of(lambda _b, _h, q, k: q >= k, *inputs[:2])
    changes = [
        lambda: state["table"].normal_(),
        lambda: state.update(table=torch.randn(HEADS, 50)),
        lambda: state.update(cap=0),
        lambda: setattr(block_mask, "mask_mod", lambda _b, _h, q, k: q < k),
    ]
    twice(run, block_mask)
    for change in changes:
        change()
        found = run(block_mask)
        torch.testing.assert_close(found, attend(block_mask))
        torch.testing.assert_close(twice(run, block_mask), found)


def test_it_may_be_under_torch_compile_already():
    inputs, inner = operands("cpu", 40, 50), torch.compile(flex_attention, backend="eager")
    found = twice(strictly(fatwood.compile, lambda *x: inner(*x) + 1), *inputs)
    assert relative_error(found, exactly(*inputs)[0] + 1) < 1e-5


def test_other_threads_get_pytorchs_own_function():
    inputs, code, seen = operands("cpu", 20, 20), flex_attention.__code__, []
    nothing = flex.BlockMask.from_kv_blocks(
        torch.zeros(1, 1, 1).int(), torch.zeros(1, 1, 1, 1).int(), seq_lengths=(20, 20)
    )
    other = threading.Thread(target=lambda: seen.append(flex_attention(*inputs, block_mask=nothing)))

    @torch.library.custom_op("tests::let_another_thread_attend", mutates_args=())
    def pause(x: torch.Tensor) -> torch.Tensor:
        other.start()
        other.join()
        return x.clone()

    run = fatwood.compile(
        lambda *x: torch.ops.tests.let_another_thread_attend(flex_attention(*x, None, nothing))
    )
    assert not run(*inputs).any()
    assert relative_error(seen[0], exactly(*inputs)[0]) < 1e-5
    assert flex_attention.__code__ is code


def test_bad_arguments_raise_pytorchs_errors():
    with pytest.raises(ValueError, match="same number of heads"):
        fatwood.compile(flex_attention)(*operands("cpu", 20, 20, groups=2))


@on_each_device
def test_a_bad_index_in_a_function_raises(device):
    inputs, table = operands(device, 200, 200), torch.randn(8, device=device)
    places = torch.zeros(200, dtype=torch.long, device=device)
    run = strictly(
        fatwood.compile, lambda *x: flex_attention(*x, lambda s, _b, _h, _q, k: s + table[places[k]])
    )
    twice(run, *inputs)
    places[170] = 8

    def run_until_it_is_seen():
        run(*inputs).cpu()
        run(*inputs)

    with pytest.raises(IndexError):
        run_until_it_is_seen()


@on_each_front_end
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_gradients(compile, device):
    """On the CPU, PyTorch only allows those of captured tensors."""
    inputs = [x.requires_grad_(device != "cpu") for x in operands(device, 150, 150, dtype=torch.float32)]
    bias = torch.randn(HEADS, 150, device=device, requires_grad=True)
    leaves = [x for x in (bias, *inputs) if x.requires_grad]
    block_mask = block_mask_of(mask := lambda _b, _h, q, k: q > k, *inputs[:2])

    def score(s, _b, h, _q, k):
        return s + bias[h, k]

    out = twice(compile(lambda *x: flex_attention(*x, score, block_mask)), *inputs)
    found, expected = (
        torch.autograd.grad(x.square().sum(), leaves) for x in (out, exactly(*inputs, score, mask)[0])
    )
    assert max(map(relative_error, found, expected)) < 1e-4
