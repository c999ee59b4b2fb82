"""What is fused into matmuls, and the logits of a large vocabulary."""

import math
import os
import pathlib

import pytest
import torch
from torch.nn import functional

import fatwood
from support import compiled, gpu_architecture, needs_gpu, on_each_device, relative_error, replay

BOUNDS = {torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


def written_gelu(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


PROGRAMS = {
    "low_rank": lambda x, w, v, b: functional.linear(x, w, b) + x @ v[:8].T @ v[:, :8].T * 0.3,
    "siblings": lambda x, w, v, b: (
        functional.linear(x[0, :99], w, b) * functional.linear(x[0, :99], v, b.flip(0))
        + (x[0, :99] @ w).sin() * (x[0, :99] @ v) * (x[0, :99] @ v.T)
    ),
    "vectors": lambda x, w, v, b: (
        (functional.silu(x[0, :1] @ w) * functional.linear(x[0, :1], v, b))
        @ torch.cat([w] * 5, 1)
        @ torch.cat([v] * 5)
    ),
    "three_terms": lambda x, w, v, b: x @ w + x @ v + x @ w.T + b,
    "scaled_factor": lambda x, w, v, b: (x * 3) @ w - (x @ v) * 2,
    "gelu": lambda x, w, v, b: functional.gelu(functional.linear(x, w, b), approximate="tanh") @ v,
    "written_gelu": lambda x, w, v, b: written_gelu(x @ w),
    "nearly_gelu": lambda x, w, v, b: written_gelu(x @ w, cubic=0.5),
    "gelu_and_its_operand": lambda x, w, v, b: written_gelu(y := x @ w) + y,
    "joined_columns": lambda x, w, v, b: (
        torch.cat([x.sin(), written_gelu(x @ w), x @ v[:, :40]], -1) @ torch.cat([w, v, w[:40]])
    ),
    "joined_rows": lambda x, w, v, b: torch.cat([x[0] @ w, x[1, :7] @ v, x[2] @ v]).cos(),
    "shared_first_piece": lambda x, w, v, b: (
        torch.cat([y := x @ w, x @ v, x], -1) * torch.cat([y, x @ v.T, x], -1)
    ),
    "cut_and_joined": lambda x, w, v, b: torch.cat((y := x @ w).split([9, y.shape[1] - 9], 1), 1) @ v,
    "cut_and_swapped": lambda x, w, v, b: torch.cat((x @ w).chunk(2, 1)[::-1], 1) @ v,
    "read_much_later": lambda x, w, v, b: ((y := (x @ w).tanh().sigmoid()) + x @ v @ w).softmax(-1) * y,
    "transposed": lambda x, w, v, b: (x @ w).transpose(1, 2).contiguous() + x.transpose(1, 2),
}


@on_each_device
@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_products_with_their_neighbours(name, trains, dtype, device):
    rows = 2048 if device == "cuda" else 256
    inputs = [torch.randn(3, rows, 128), *torch.randn(2, 128, 128) / 11, torch.randn(128)]
    inputs = [x.to(device, dtype).requires_grad_(trains) for x in inputs]
    exact = [x.detach().double().requires_grad_(trains) for x in inputs]
    results = [[replay(PROGRAMS[name], *inputs)], [PROGRAMS[name](*exact)]]
    tangent = torch.randn_like(results[0][0])
    for found, given in zip(results, (inputs, exact), strict=True):
        found.extend(torch.autograd.grad(found[0], given[:2], tangent.to(found[0])) if trains else [])
    for ours, theirs in zip(*results, strict=True):
        assert relative_error(ours.detach(), theirs.detach()) < BOUNDS[dtype]


BEFORE_FP8 = {
    "nothing": lambda x: x,
    "concatenation": lambda x: torch.cat([x[..., :512] * 9, x[..., 512:].relu()], -1),
    "gelu": lambda x: functional.gelu(x - x[0, 99], approximate="tanh"),
}


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("freeze", "rows"), [(False, 600), (True, 300)])
@pytest.mark.parametrize("before", BEFORE_FP8)
def test_fp8_has_its_documented_error(dtype, freeze, rows, before):
    linear = torch.nn.Linear(2048, 768).to("cuda", dtype).requires_grad_(False)
    x = (torch.randn(2, rows, 2048) * torch.logspace(-2, 2, rows)[:, None]).to(linear.weight)
    x[0, 5] = 0

    def layer(x):
        return linear(BEFORE_FP8[before](x))

    run = torch.compile(layer, backend="fatwood", options={"precision": "fp8", "freeze": freeze})
    run(x)
    errors = (run(x) - layer(x)).float().norm(dim=-1) / layer(x).float().norm(dim=-1)
    has_fp8 = gpu_architecture() >= 89
    assert 0.02 * has_fp8 <= errors.median() <= errors.max() < 0.05


CLASSES = 24001


def shifted_loss(x, weight, bias, targets):
    logits = functional.linear(x, weight, bias).float()
    return functional.cross_entropy(logits[:, :-1].reshape(-1, CLASSES), targets[:, 1:].reshape(-1))


def capped_loss(x, weight, _bias, targets):
    logits = (x @ weight.T / 5).tanh() * 5
    return functional.cross_entropy(
        logits.flatten(0, 1), targets.flatten(), reduction="none", label_smoothing=0.1
    ).sum()


def plain_loss(x, weight, bias, targets):
    return functional.cross_entropy(functional.linear(x, weight, bias).flatten(0, 1), targets.flatten())


def loss_and_logits(x, weight, bias, targets):
    logits = functional.linear(x, weight, bias)
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten()) + logits.square().mean()


def through_each_front_end(loss, *facts, quick):
    """Each case takes many seconds, so `make test` runs it through only one."""
    return [
        pytest.param(
            loss,
            *facts,
            compile,
            id=f"{loss.__name__}-{facts[0]}-{name}",
            marks=[] if name == quick else pytest.mark.sweep,
        )
        for name, compile in {"backend": compiled, "capture": fatwood.compile}.items()
    ]


@on_each_device
@pytest.mark.parametrize(
    ("loss", "trains_head", "is_chunked", "compile"),
    [
        *through_each_front_end(plain_loss, False, True, quick="backend"),
        *through_each_front_end(plain_loss, True, True, quick="capture"),
        *through_each_front_end(capped_loss, False, True, quick="backend"),
        *through_each_front_end(shifted_loss, False, False, quick="capture"),
        *through_each_front_end(loss_and_logits, False, False, quick="backend"),
    ],
)
def test_the_logits_of_a_loss_never_exist_whole(
    loss, trains_head, is_chunked, compile, device, largest_buffer
):
    head = torch.nn.Linear(16, CLASSES, device=device).requires_grad_(trains_head)
    run = compile(loss)
    for length in (1100, 1100, 1030, 1030):
        x, targets = (
            torch.randn(2, length, 16, device=device, requires_grad=True),
            torch.randint(0, CLASSES, (2, length), device=device),
        )
        targets[0, :9] = -100
        learners = [x, head.weight, head.bias] if trains_head else [x]
        losses = [function(x, head.weight, head.bias, targets) for function in (run, loss)]
        for ours, theirs in zip(
            *[[y.detach(), *torch.autograd.grad(y, learners)] for y in losses], strict=True
        ):
            assert relative_error(ours, theirs) < 2e-5
    assert not is_chunked or largest_buffer() < 2 * 1030 * CLASSES * 4 * 0.6
    assert fatwood.stats().runs >= 4


def squared_loss(x, weight, bias, targets):
    """The gradient of each row depends on the loss of all, so no chunk can go all the way."""
    return plain_loss(x, weight, bias, targets).square()


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.float32),
        pytest.param("cuda", torch.float32, marks=needs_gpu),
        pytest.param("cuda", torch.bfloat16, marks=needs_gpu),
    ],
)
@pytest.mark.parametrize(
    ("loss", "trains_head", "is_computed_once"),
    [
        (plain_loss, True, True),
        *(
            pytest.param(*case, marks=pytest.mark.sweep)
            for case in [(plain_loss, False, True), (capped_loss, True, True), (squared_loss, True, False)]
        ),
    ],
)
def test_a_whole_step_takes_each_chunk_of_logits_to_its_gradients(
    loss, trains_head, is_computed_once, device, dtype, capfd, monkeypatch
):
    monkeypatch.setenv("FATWOOD_DUMP", "1")
    head = torch.nn.Linear(16, CLASSES, device=device, dtype=dtype).requires_grad_(trains_head)

    def step(x, weight, bias, targets):
        y = loss(x, weight, bias, targets)
        return y.detach(), *torch.autograd.grad(
            y, [x, weight, bias] if trains_head else [x], materialize_grads=True
        )

    run = fatwood.compile(step, strict=True)
    for length in [600, 600] if device == "cpu" else [1100, 1100, 1030, 1030]:
        x = torch.randn(2, length, 16, device=device, dtype=dtype, requires_grad=True)
        targets = torch.randint(0, CLASSES, (2, length), device=device)
        targets[0, :9], targets[1, -1] = -100, CLASSES - 1
        wide = [each.detach().float().requires_grad_() for each in (x, head.weight, head.bias)]
        for ours, theirs in zip(run(x, head.weight, head.bias, targets), step(*wide, targets), strict=True):
            assert relative_error(ours, theirs) < BOUNDS[dtype]
    first_graph = capfd.readouterr().err.split("\n# ")[0]
    assert ("chunk :" in first_graph) == is_computed_once
    assert fatwood.stats().runs


@needs_gpu
def test_tuning_gives_right_results_and_keeps_its_choices():
    model = torch.nn.Sequential(
        torch.nn.Linear(300, 1000), torch.nn.LayerNorm(1000), torch.nn.Linear(1000, 64)
    ).cuda()
    x, count = torch.randn(512, 300, device="cuda"), torch.zeros(1, device="cuda")

    def step(x):
        count.add_(1)
        return model(x).softmax(0)

    with torch.no_grad():
        assert relative_error(torch.compile(step, backend="fatwood", mode="max-autotune")(x), step(x)) < 1e-4
    assert count.item() == 2
    files = pathlib.Path(os.environ["FATWOOD_CACHE_DIR"]).rglob("*")
    assert sum(path.is_file() and b"the quickest of" in path.read_bytes() for path in files) >= 3
