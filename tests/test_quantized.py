"""Weights of 4 and 8 bits, against bitsandbytes itself."""

import contextlib
import copy
import itertools

import bitsandbytes as bnb
import bitsandbytes.functional as bnb_functional
import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import fatwood
from architectures import DECODER
from support import compiled, on_each_device, on_each_front_end, relative_error, replay, run_graph, trace

BLOCKS = [32, 64, 128, 256, 512, 1024, 2048, 4096]
STORAGES = [torch.uint8, torch.float16, torch.bfloat16, torch.float32]
BOUNDS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def quantized(shape, device, dtype=torch.float32, **settings):
    return bnb_functional.quantize_4bit(torch.randn(shape, device=device).to(dtype), **settings)


def dequantized(codes, state):
    """With AVX-512, bitsandbytes takes wrong scales where a block spans rows. As one row it is right."""
    flat = copy.copy(state)
    flat.shape = torch.Size([1, state.shape.numel()])
    return bnb_functional.dequantize_4bit(codes, flat).view(state.shape)


@on_each_device
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("code", ["nf4", "fp4"])
def test_dequantized_values_are_bitsandbytes_own(code, is_nested, device):
    shapes = itertools.cycle([(96, 352), (37, 24), (8, 1031)])
    formats = [
        *zip(BLOCKS, itertools.cycle(STORAGES), shapes),
        (64, torch.uint8, (7, 33)),
        (32, torch.uint8, (300, 64)),
    ]
    for (block, storage, shape), dtype in zip(formats, itertools.cycle(BOUNDS)):
        settings = {"blocksize": block, "quant_type": code, "compress_statistics": is_nested}
        codes, state = quantized(shape, device, dtype, quant_storage=storage, **settings)
        expected = dequantized(codes, state)
        assert_close(replay(bnb_functional.dequantize_4bit, codes, state), expected, rtol=0, atol=0)


@on_each_device
@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("rows", [1, 3, 7, 13, 40, 200])
def test_products_and_their_gradients(rows, dtype, device):
    formats = [
        ((72, 448), {"quant_type": "nf4", "compress_statistics": True}),
        ((130, 96), {"quant_type": "fp4", "blocksize": 256, "quant_storage": torch.float16}),
        ((24, 2304), {"quant_type": "nf4", "blocksize": 32, "compress_statistics": True}),
        ((40, 50), {"quant_type": "nf4"}),
    ]
    for shape, settings in formats:
        codes, state = quantized(shape, device, dtype, **settings)
        weight = dequantized(codes, state).double()
        x = torch.randn(rows, shape[1], device=device, dtype=dtype, requires_grad=True)
        bias, tangent = torch.randn(shape[0]).to(x), torch.randn(rows, shape[0]).to(x)
        y = replay(bnb.matmul_4bit, x, codes, state, None, bias)
        assert y.dtype == dtype
        assert relative_error(y.detach(), x.detach().double() @ weight.t() + bias) < BOUNDS[dtype]
        assert (
            relative_error(torch.autograd.grad(y, x, tangent)[0], tangent.double() @ weight) < BOUNDS[dtype]
        )
    assert fatwood.stats().quantized_products == 2 * len(formats)


@pytest.mark.parametrize("code", ["nf4", "fp4"])
@pytest.mark.parametrize("rows", [1, 6, 19])
def test_weights_that_bitsandbytes_has_repacked_for_the_cpu(rows, code):
    codes, state = quantized((96, 192), "cpu", quant_type=code)
    table = bnb_functional.get_4bit_type(code, "cpu")
    nibbles = torch.stack([codes >> 4, codes & 15], -1).view(-1, 64).long()
    weight = (table.bfloat16().float()[nibbles] * state.absmax.bfloat16().float()[:, None]).view(96, 192)
    codes, state = bnb_functional._convert_weight_packed_for_cpu(codes, state)
    x = torch.randn(rows, 192)

    def multiply(x, codes, scales, table):
        return torch.ops.bitsandbytes.gemv_4bit(x, codes, (96, 192), scales, table, 64)

    inputs = x, codes, state.absmax, table
    expected = (x.bfloat16().float() @ weight.t()).bfloat16().float()
    assert relative_error(run_graph(trace(multiply, inputs), inputs)[0], expected) < 2e-4
    assert fatwood.stats().quantized_products == 1


class Repacking(torch.nn.Linear):
    """As `Linear4bit` is on a processor with AVX512-BF16."""

    def forward(self, x):
        if self.weight.dim() == 2:
            self.weight.data = self.weight.data.T.flatten()
        return x @ self.weight.view(self.in_features, -1)


@pytest.mark.filterwarnings("ignore:Fatwood runs")
@on_each_front_end
@pytest.mark.parametrize("kind", [Repacking, bnb.nn.Linear4bit])
@torch.no_grad()
def test_a_layer_that_repacks_its_weight_at_its_first_call_is_compiled_afterwards(kind, compile):
    layer, x = kind(128, 64).to("cpu").eval(), torch.randn(2, 128)
    run = compile(layer)
    results = [run(x) for _ in range(4)]
    runs = fatwood.stats().runs
    for found in [*results, run(x)]:
        assert relative_error(found, layer(x)) < 1e-2
    assert fatwood.stats().runs > runs


@on_each_device
@pytest.mark.parametrize("rows", [1, 5, 100])
def test_bytes_with_a_scale_for_each_row(rows, device):
    def linear(x, codes, scales):
        return torch.nn.functional.linear(x, codes.to(x.dtype) * scales[:, None])

    codes = torch.randint(-128, 128, (70, 96), dtype=torch.int8, device=device)
    inputs = torch.randn(rows, 96, device=device), codes, torch.rand(70, device=device)
    assert relative_error(replay(linear, *inputs), linear(*inputs)) < 1e-5
    assert fatwood.stats().quantized_products == 1


@on_each_device
@on_each_front_end
@pytest.mark.parametrize("threshold", [0.0, 3.0])
def test_linear8bitlt_runs_correctly(threshold, compile, device):
    layer = bnb.nn.Linear8bitLt(64, 32, has_fp16_weights=False, threshold=threshold).to(device).eval()
    run = compile(layer)
    with torch.no_grad():
        for _ in range(4):
            x = torch.randn(5, 64, device=device, dtype=torch.float16)
            assert relative_error(run(x), layer(x)) < 2e-3


def test_an_unknown_layout_is_left_to_bitsandbytes():
    codes, state = quantized((8, 64), "cpu", quant_type="nf4")

    def expand(codes, scales):
        return torch.ops.bitsandbytes.dequantize_4bit(codes, scales, 64, "nf4", (8, 64), torch.float32)

    scales = state.absmax.repeat_interleave(2)[::2]
    assert_close(compiled(expand)(codes, scales), expand(codes, scales))
    assert fatwood.stats().fallbacks == {"bitsandbytes.dequantize_4bit.default": 1}
    assert "layout" in fatwood.stats().fallback_reasons["bitsandbytes.dequantize_4bit.default"]


@pytest.fixture(scope="module")
def qwen_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    settings = DECODER | {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**settings)).save_pretrained(folder)
    return folder


def adapter(**settings):
    return peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **settings)


def qlora(folder, device, *, checkpoints=False, layers=2, **settings):
    bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        quantization_config=bits,
        device_map=device,
        num_hidden_layers=layers,
        layer_types=["full_attention"] * layers,
    )
    if checkpoints:
        model.gradient_checkpointing_enable()
    torch.manual_seed(0)
    return peft.get_peft_model(model, adapter(**settings)).train()


def loss_and_gradients(model, ids):
    model.zero_grad()
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    return loss.detach(), torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


@on_each_device
@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("front_end", ["capture", "backend"])
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_every_4_bit_layer_of_a_qlora_step_runs_fatwoods_kernel(front_end, checkpoints, device, qwen_folder):
    settings = {"checkpoints": checkpoints, "lora_dropout": 0.1 * (front_end == "capture")}
    settings["layers"] = 1 if checkpoints and front_end == "backend" else 2  # Dynamo traces those slowly.
    model, twin = (qlora(qwen_folder, device, **settings) for _ in range(2))
    run = fatwood.compile(model, strict=True) if front_end == "capture" else compiled(model)
    for step in range(3):
        ids = torch.randint(3, 90, (2, 12), device=device)
        with torch.profiler.profile() if step == 2 else contextlib.nullcontext() as profile:
            torch.manual_seed(step)
            actual = loss_and_gradients(run, ids)
        torch.manual_seed(step)
        for ours, theirs in zip(actual, loss_and_gradients(twin, ids), strict=True):
            assert relative_error(ours, theirs) < 1e-4
    assert [event.name for event in profile.events() if "bitsandbytes" in event.name] == []
    assert fatwood.stats().fallbacks == {}
    assert fatwood.stats().quantized_products


def test_one_warning_names_the_remedy_if_dynamo_leaves_out_checkpointed_layers(qwen_folder, recwarn):
    run = compiled(qlora(qwen_folder, "cpu", checkpoints=True))
    for _ in range(4):
        loss_and_gradients(run, torch.randint(3, 90, (2, 12)))
    remedies = [warning for warning in recwarn if "Use fatwood.compile" in str(warning.message)]
    assert len(remedies) == (fatwood.stats().quantized_products == 0)


def test_no_expanded_weight_is_saved_for_backward(qwen_folder):
    run, ids, sizes = fatwood.compile(qlora(qwen_folder, "cpu")), torch.randint(3, 90, (1, 4)), []
    run(input_ids=ids)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.shape) or t, lambda t: t):
        run(input_ids=ids)
    assert sizes
    assert not {(64, 64), (128, 64), (64, 128), (32, 64)} & {tuple(size[-2:]) for size in sizes}


@on_each_front_end
def test_a_change_of_adapters_takes_effect_on_the_next_call(compile, qwen_folder):
    model, ids = qlora(qwen_folder, "cpu", layers=1), torch.randint(3, 90, (1, 6))
    run, tuner, seen = compile(model), model.base_model, []

    def swap():
        model.add_adapter("other", adapter())
        model.set_adapter("other")

    changes = [model.train, tuner.disable_adapter_layers, tuner.enable_adapter_layers, swap]
    with torch.no_grad():
        for change in [*changes, tuner.merge_adapter, tuner.unmerge_adapter]:
            change()
            seen.append(copy.deepcopy(model(input_ids=ids).logits))
            for _ in range(2):
                assert relative_error(run(input_ids=ids).logits, seen[-1]) < 1e-4
    assert all(relative_error(*pair) > 1e-3 for pair in itertools.pairwise(seen))
    assert fatwood.stats().runs >= len(seen)
