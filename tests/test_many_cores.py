"""How the steps of real models split for 64 cores. Tasks are counted, so this needs no such machine."""

import contextlib
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

import fatwood
from support import compiled, observed_steps
from workloads import import_geometric

CORES = 64

# Enough work for a core: what it gets through in some 20 microseconds. A step must keep this share of the
# cores busy that it has work for, and must wake none for less than the second share of such work.
OPERATIONS, BYTES = 1 << 21, 1 << 18
LEAST_BALANCE, LEAST_WORK = 1 / 2, 1 / 32


def language_model(kind, **settings):
    import transformers

    model = getattr(transformers, kind)
    return model(model.config_class(vocab_size=4096, num_hidden_layers=1, **settings))


def llama():
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    return language_model("LlamaForCausalLM", hidden_size=576, intermediate_size=1536, **heads)


def tokens(*shape):
    return torch.randint(0, 4096, shape)


def bert():
    model, ids = language_model("BertModel").eval(), tokens(1, 128)
    return lambda run: run(model)(ids)


def llama_prefill():
    model, ids = llama().eval(), tokens(1, 512)
    return lambda run: run(model)(ids, use_cache=False)


def llama_decoding():
    from transformers import StaticCache

    model, ids = llama().eval(), tokens(1, 1)
    cache = StaticCache(config=model.config, max_cache_len=4096)
    model(tokens(1, 4), past_key_values=cache)
    return lambda run: run(model)(ids, past_key_values=cache)


def llama_training():
    model, ids = llama().train(), tokens(1, 256)
    return torch.enable_grad()(lambda run: run(model)(ids, labels=ids, use_cache=False).loss.backward())


def image_model(name, **settings):
    import timm

    model, image = timm.create_model(name, **settings).eval(), torch.randn(1, 3, 224, 224)
    return lambda run: run(model)(image)


def resnet():
    return image_model("resnet14t")


def convnext():
    return image_model("convnext_tiny", depths=(1, 1, 1, 1))


def conformer_convolution():
    model = nn.Sequential(nn.Conv1d(256, 256, 31, padding=15, groups=256), nn.GroupNorm(1, 256), nn.SiLU())
    sound = torch.randn(1, 256, 2000)
    return lambda run: run(model)(sound)


def graphsage_training():
    model = import_geometric().nn.GraphSAGE(100, 128, num_layers=2, out_channels=47)
    graph = torch.randn(8000, 100), torch.randint(0, 8000, (2, 80000))
    return torch.enable_grad()(lambda run: run(model)(*graph).square().mean().backward())


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def steps_with_many_cores(call):
    run = functools.cache(functools.partial(fatwood.compile, strict=True))
    call(run)
    with threads(CORES):
        return observed_steps(lambda: call(run))


@pytest.mark.parametrize(
    "build",
    [
        bert,
        llama_prefill,
        llama_decoding,
        llama_training,
        resnet,
        convnext,
        conformer_convolution,
        graphsage_training,
    ],
)
@torch.no_grad()
def test_each_step_keeps_as_many_cores_busy_as_it_has_work_for(build):
    faults, shared = [], 0
    for step in steps_with_many_cores(build()):
        if not step.split.tasks:  # It is ATen's.
            continue
        work = step.operations / OPERATIONS + step.bytes / BYTES
        busy = step.split.tasks / step.split.rounds
        shared += busy >= LEAST_BALANCE * CORES
        if busy < LEAST_BALANCE * min(work, CORES) or step.split.workers > max(1, work / LEAST_WORK):
            faults.append(f"{step.name} {step.sizes} has work for {work:.1f} cores, and {step.split}")
    assert not faults, "\n".join(faults)
    assert shared


def with_an_infinity(*shape):
    x = torch.randn(shape)
    x.view(-1)[x.numel() // 3] = torch.inf
    return x


def attention_gradients(query, key, value):
    operands = [x.detach().requires_grad_() for x in (query, key, value)]
    attend = functools.partial(functional.scaled_dot_product_attention, is_causal=True)
    return lambda run: torch.autograd.grad(run(attend)(*operands).sin().sum(), operands)


def applied(function, *operands, **options):
    bound = functools.partial(function, **options)
    return lambda run: run(bound)(*operands)


r = torch.randn
SPLIT_BY_THREADS = {
    "Winograd": lambda: applied(functional.conv2d, r(1, 32, 15, 14), r(272, 32, 3, 3), r(272), padding=1),
    "Winograd with an infinity": lambda: applied(
        functional.conv2d, with_an_infinity(1, 32, 30, 30), r(144, 32, 3, 3)
    ),
    "a long line of pixels": lambda: applied(
        functional.conv1d, r(1, 64, 999), r(64, 1, 31), padding=15, groups=64
    ),
    "a few rows": lambda: applied(torch.mm, r(49, 900), r(900, 200)),
    "a deep matmul": lambda: applied(torch.mm, r(5003, 47).t(), r(5003, 20)),
    "a scatter of scalars": lambda: applied(
        torch.index_add, r(100), 0, torch.randint(100, (70001,)), r(70001)
    ),
    "attention's gradient": lambda: attention_gradients(r(1, 3, 200, 64), r(1, 3, 200, 64), r(1, 3, 200, 64)),
}


@pytest.mark.parametrize("name", SPLIT_BY_THREADS)
def test_the_results_are_eagers_and_the_same_as_on_one_core(name):
    call = SPLIT_BY_THREADS[name]()
    run = functools.cache(functools.partial(fatwood.compile, strict=True, fallback=False))
    results = []
    for count in (1, 1, 5, CORES):
        runs = fatwood.stats().runs
        with threads(count):
            results.append(call(run))
    assert fatwood.stats().runs > runs
    eager, alone, *shared = results
    torch.testing.assert_close(alone, eager, equal_nan=True, atol=1e-3, rtol=1e-4)
    for other in shared:
        torch.testing.assert_close(other, alone, equal_nan=True, atol=0, rtol=0)


@torch.no_grad()
def test_a_sum_that_was_cut_for_a_long_depth_is_right_for_a_short_one():
    def program(a, b, index):
        return a.t() @ b, a.new_zeros(10).index_add(0, index, a[:, 0])

    run = compiled(program, dynamic=True, fallback=False)
    for depth in (40001, 5000, 300, 2):
        operands = r(depth, 5).round(), r(depth, 7).round(), torch.randint(10, (depth,))
        torch.testing.assert_close(run(*operands), program(*operands), atol=0, rtol=0)
    assert (fatwood.stats().graphs, fatwood.stats().runs) == (1, 4)
