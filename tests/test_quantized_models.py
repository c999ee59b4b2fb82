"""Whole models with the weights that people download: GGUF's, torchao's and compressed-tensors'."""

import copy
import functools

import diffusers
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fatwood
from support import mostly_swept, needs_gpu, on_each_device, relative_error
from weights import with_gguf_weights

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2}


def dtype_on(device):
    return torch.bfloat16 if device == "cuda" else torch.float32


def perceptron(device, width=256):
    layers = nn.Linear(width, 512), nn.GELU(), nn.Linear(512, 64, bias=False)
    return nn.Sequential(*layers).to(device, dtype_on(device)).requires_grad_(False)


def with_gguf(name):
    return lambda model, device: with_gguf_weights(model, name, dtype_on(device), device)


def with_torchao(name, **settings):
    def quantize(model, _device):
        quantization = pytest.importorskip("torchao.quantization")
        if group := settings.get("granularity"):
            chosen = settings | {"granularity": quantization.PerGroup(group)}
        quantization.quantize_(model, getattr(quantization, name)(**chosen if group else settings))
        return model

    return quantize


def compressor_of(model):
    return pytest.importorskip("compressed_tensors").ModelCompressor.from_pretrained_model(
        model, "pack-quantized"
    )


def with_compressed_tensors(**weights):
    def quantize(model, _device):
        library = pytest.importorskip("compressed_tensors.quantization")
        scheme = library.QuantizationScheme(targets=["Linear"], weights=library.QuantizationArgs(**weights))
        config = library.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
        library.apply_quantization_config(model, config)
        for name, weight in model.named_parameters():
            if name.endswith("weight_scale"):
                weight.data.uniform_(0.08, 0.16).div_(1 << weights["num_bits"])
            elif name.endswith("weight_zero_point"):
                weight.data.random_(-3, 3)
        compressor_of(model).compress_model(model)
        return model

    return quantize


QUANTIZERS = {
    "Q4_K": with_gguf("Q4_K"),
    "Q8_0": with_gguf("Q8_0"),
    "int8": with_torchao("Int8WeightOnlyConfig"),
    "int4": with_torchao("IntxWeightOnlyConfig", weight_dtype=getattr(torch, "int4", None), granularity=32),
    "float8": with_torchao("Float8WeightOnlyConfig"),
    "gptq": with_compressed_tensors(num_bits=4, group_size=128, strategy="group"),
    "awq": with_compressed_tensors(num_bits=4, group_size=32, strategy="group", symmetric=False),
    "gptq8": with_compressed_tensors(num_bits=8, strategy="channel"),
}


def with_lora(model):
    config = peft.LoraConfig(r=8, target_modules=["0", "2"], init_lora_weights=False)
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False)


@on_each_device
@pytest.mark.parametrize("name", mostly_swept(QUANTIZERS, "Q4_K", "int8", "float8", "awq"))
def test_a_lora_trains_on_top_and_no_weight_is_saved(device, name):
    def make(prepare):
        torch.manual_seed(0)
        model = QUANTIZERS[name](perceptron(device), device)
        prepare(model)  # PEFT cannot wrap a layer of compressed-tensors as it is loaded.
        torch.manual_seed(0)
        return with_lora(model)

    def step(model, x):
        y = model(x)
        return y, *torch.autograd.grad(
            y.sin().sum(), [x, *(w for w in model.parameters() if w.requires_grad)]
        )

    plain = make(lambda model: model(torch.ones(1, 256, device=device, dtype=dtype_on(device))))
    run = fatwood.compile(make(fatwood.compile), strict=True, fallback=False)
    for rows in (5, 9, 3, 20):
        x = torch.randn(rows, 256, device=device, dtype=dtype_on(device), requires_grad=True)
        for actual, expected in zip(step(run, x), step(plain, x), strict=True):
            assert relative_error(actual, expected) < TOLERANCES[x.dtype]
    stats = fatwood.stats()
    assert (stats.recordings, stats.runs) == (2, 4)
    assert stats.quantized_products >= 4
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda kept: saved.append(kept) or kept, lambda kept: kept):
        run(x)
    assert fatwood.stats().runs == 5
    assert max(kept.numel() for kept in saved if kept.dtype in TOLERANCES) <= rows * 512


@on_each_device
@pytest.mark.parametrize("name", mostly_swept(QUANTIZERS, "float8"))
def test_a_checkpoint_saves_the_very_codes(device, name):
    model = QUANTIZERS[name](perceptron(device), device)
    fatwood.compile(model)
    plain = functools.partial(checkpoint, model, use_reentrant=False)
    run, saved = fatwood.compile(lambda x: plain(x), strict=True), []
    x = torch.randn(3, 256, device=device, dtype=dtype_on(device), requires_grad=True)
    run(x)
    with torch.autograd.graph.saved_tensors_hooks(lambda kept: saved.append(kept) or kept, lambda kept: kept):
        results = run(x), run(x)
    gradients = [torch.autograd.grad(y.sum(), x)[0] for y in (results[0], plain(x))]
    assert relative_error(*gradients) < TOLERANCES[x.dtype]
    large = [kept.data_ptr() for kept in saved if kept.numel() > 3 * 512]
    assert 0 < len(large) == 2 * len(set(large))  # Both calls have saved the same memory.


@pytest.mark.parametrize("option", ["freeze", "verify"])
def test_float8_weights_are_followed_as_they_change(option):
    codes, x = torch.randn(8, 64).to(torch.float8_e4m3fn), torch.randn(3, 64)
    layer = nn.Module()
    layer.codes, layer.forward = nn.Parameter(codes, requires_grad=False), lambda x: x @ layer.codes.float().T
    run = fatwood.compile(layer, strict=True, **{option: True})
    with torch.no_grad():
        for _ in range(4):
            assert_close(run(x), layer(x))
            layer.codes.copy_(torch.randn(8, 64))
    assert fatwood.stats().quantized_products
    assert not fatwood.stats().fallbacks


@on_each_device
@pytest.mark.parametrize("name", mostly_swept(QUANTIZERS, "Q4_K", "float8", "gptq"))
def test_a_model_is_exported_with_its_weights_packed(device, name, tmp_path):
    model = QUANTIZERS[name](perceptron(device), device)
    x = torch.randn(3, 256, device=device, dtype=dtype_on(device))
    fatwood.export(model, (x,), tmp_path / "model.fw")
    assert (tmp_path / "model.fw").stat().st_size < 1.2 * (256 + 64) * 512
    assert b"quantized(" in (tmp_path / "model.fw").read_bytes()
    actual = fatwood.load(tmp_path / "model.fw")(x.float().cpu().numpy())
    assert relative_error(torch.from_numpy(actual), model(x).cpu()) < TOLERANCES[x.dtype]


def test_a_packed_weight_cannot_be_written_to_unnoticed():
    model = QUANTIZERS["awq"](perceptron("cpu"), "cpu")
    run, x = fatwood.compile(model), torch.randn(2, 256)
    expected = run(x)
    with pytest.raises(RuntimeError, match="dequantize=True"):
        with_lora(copy.deepcopy(model)).merge_and_unload()
    with pytest.raises(RuntimeError, match="dequantize=True"):
        model[0].weight.data[0].zero_()
    compressor_of(model).decompress_model(model)
    assert_close(run(x), expected)
    model[2].weight.data.zero_()
    assert not run(x).any()


@needs_gpu
@pytest.mark.parametrize("rows", [1, 20, 200, 800])
def test_torchaos_tiles_are_read_in_place(rows):
    quantize = with_torchao("Int4WeightOnlyConfig", group_size=64, int4_packing_format="tile_packed_to_4d")
    model = quantize(perceptron("cuda", 1024), "cuda")
    run, x = fatwood.compile(model, strict=True, fallback=False), torch.randn(rows, 1024).cuda().bfloat16()
    run(x)
    assert relative_error(run(x), model(x)) < 5e-3
    assert (fatwood.stats().runs, fatwood.stats().quantized_products) == (1, 2)


@on_each_device
@pytest.mark.sweep
def test_an_awq_checkpoint_generates_and_stays_packed(device, tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=99, hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2
    )
    source = QUANTIZERS["awq"](transformers.LlamaForCausalLM(config), "cpu")
    source.save_pretrained(tmp_path)
    compressor_of(source).update_config(tmp_path)
    plain, model = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device) for _ in range(2))
    run, prompt = fatwood.compile(model), torch.arange(3, 9, device=device)[None]
    settings = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    for _ in range(2):
        assert_close(run.generate(prompt, **settings), plain.generate(prompt, **settings))
    assert not fatwood.stats().uncompiled
    assert fatwood.stats().quantized_products >= 7
    assert model.model.layers[0].mlp.up_proj.weight_packed.dtype is torch.int32
    assert not hasattr(plain.model.layers[0].mlp.up_proj, "weight_packed")


@pytest.mark.sweep
@on_each_device
@pytest.mark.parametrize("options", [{}, {"freeze": True}, {"verify": True}], ids=str)
def test_a_gguf_file_is_read_in_place(device, options, tmp_path):
    import gguf

    source = flux_transformer(32)
    source.save_config(tmp_path)
    writer, count = gguf.GGUFWriter(tmp_path / "flux.gguf", "flux"), 0
    for name, weight in source.state_dict().items():
        is_packed = weight.dim() == 2 and weight.shape[1] % 32 == 0
        kind = gguf.GGMLQuantizationType[("Q5_1", "Q4_0")[count % 2] if is_packed else "F32"]
        writer.add_tensor(name, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
        count += is_packed
    (
        writer.write_header_to_file(),
        writer.write_kv_data_to_file(),
        writer.write_tensors_to_file(),
        writer.close(),
    )
    model = diffusers.FluxTransformer2DModel.from_single_file(
        str(tmp_path / "flux.gguf"),
        config=str(tmp_path),
        quantization_config=diffusers.GGUFQuantizationConfig(),
    ).to(device)
    sizes = (1, 20, 16), (1, 12, 48), (1, 24), (1,), (20, 3), (12, 3)
    run, inputs = (
        fatwood.compile(model, strict=True, **options),
        [torch.rand(size, device=device) for size in sizes],
    )
    with torch.no_grad():
        for _ in range(3):
            assert relative_error(run(*inputs).sample, model(*inputs).sample) < 1e-5
    assert fatwood.stats().quantized_products >= count


def flux_transformer(width):
    return diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=width // 2,
        axes_dims_rope=(width // 8, width // 8, width // 4),
        num_attention_heads=2,
        joint_attention_dim=48,
        pooled_projection_dim=24,
    )


def flux_pipeline(device, name):
    torch.manual_seed(0)
    transformer = flux_transformer(256 if name.endswith("K") else 32)
    with_gguf_weights(transformer, name, torch.float32, "cpu")
    transformer.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_v"], init_lora_weights=False))
    vae = diffusers.AutoencoderKL(block_out_channels=(32,), shift_factor=0.1)
    pipeline = diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(), vae.eval(), None, None, None, None, transformer.eval()
    )
    pipeline.set_progress_bar_config(disable=True)
    pipeline.enable_model_cpu_offload(device=device)
    return pipeline


@on_each_device
@pytest.mark.parametrize("name", mostly_swept(["Q8_0", "Q4_K"], "Q8_0"))
def test_flux_with_gguf_a_lora_and_offloading_settles(device, name):
    def draw(pipeline, number):
        generator = torch.Generator().manual_seed(number)
        height, width = [(8, 8), (12, 10), (16, 6)][number % 3]
        return pipeline(
            prompt_embeds=torch.randn(1, 12, 48, generator=generator).to(device),
            pooled_prompt_embeds=torch.randn(1, 24, generator=generator).to(device),
            height=height,
            width=width,
            num_inference_steps=2,
            generator=generator,
            output_type="pt",
        ).images

    plain, pipeline = flux_pipeline(device, name), fatwood.compile(flux_pipeline(device, name), strict=True)
    counts = []
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for number in range(20):
            assert_close(draw(pipeline, number), draw(plain, number), rtol=0, atol=1e-4)
            counts.append((fatwood.stats().recordings, fatwood.stats().runs))
    assert counts[19] == (counts[3][0], counts[3][1] + 16 * 3)  # Two steps, and the VAE.
    assert fatwood.stats().quantized_products
    assert not fatwood.stats().fallbacks
    assert pipeline.transformer.proj_out.weight.is_cpu
