"""The hooks that fit a model into a small GPU: the weights move, and nothing is recorded again."""

import copy

import accelerate
import diffusers
import peft
import pytest
import torch
from accelerate.hooks import remove_hook_from_module
from torch.testing import assert_close

import fatwood
from support import needs_gpu, on_each_device
from zoo import pipelines

BLOCKS, CLOSE = 3, {"rtol": 1e-4, "atol": 1e-4}


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=0,
        num_single_layers=BLOCKS,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 4),
    )
    return model.eval().requires_grad_(False)


def request(length, device):
    sizes = {
        "hidden_states": (1, length, 4),
        "encoder_hidden_states": (1, 3, 8),
        "pooled_projections": (1, 8),
    }
    sizes |= {"timestep": (1,), "img_ids": (length, 3), "txt_ids": (3, 3)}
    return {name: torch.rand(size, device=device) for name, size in sizes.items()}


def by_group(level, **options):
    def offload(model, device):
        count = 1 if options.get("use_stream") else 2
        model.enable_group_offload(
            torch.device(device), offload_type=level, num_blocks_per_group=count, **options
        )

    return offload


def cast(model, device):
    model.to(device).enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


def cast_with_an_adapter(model, device):
    torch.manual_seed(0)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False))
    cast(model.eval(), device)


def cast_and_by_group(model, device):
    cast(model, "cpu")
    by_group("block_level")(model, device)


WAYS = {
    "blocks": by_group("block_level"),
    "leaves": by_group("leaf_level"),
    "sequential": accelerate.cpu_offload,
    "casting": cast,
    "casting_with_an_adapter": cast_with_an_adapter,
    "casting_and_blocks": cast_and_by_group,
    "blocks_on_a_stream": by_group("block_level", use_stream=True),
    "leaves_on_a_stream": by_group("leaf_level", use_stream=True, record_stream=True),
}
QUICK = ("blocks", "casting", "sequential")


def ways_on(device):
    for name in (name for name in WAYS if device == "cuda" or "stream" not in name):
        marks = [needs_gpu] if device == "cuda" else [] if name in QUICK else [pytest.mark.sweep]
        yield pytest.param(name, device, marks=marks)


def placement(model):
    return [(weight.dtype, weight.device) for weight in model.parameters()]


@torch.no_grad()
@pytest.mark.parametrize(("name", "device"), [*ways_on("cpu"), *ways_on("cuda")])
def test_the_weights_move_and_nothing_is_recorded_again(name, device):
    plain = flux()
    model = copy.deepcopy(plain)
    for each in (plain, model):
        WAYS[name](each, device)
    twin = fatwood.compile(model, strict=True)
    for n, length in enumerate((4, 6, 6, 9, 4, 4, 4, 4, 4, 4, 4, 12)):
        before, given = fatwood.stats(), request(length, device)
        assert_close(twin(**given).sample, plain(**given).sample, **CLOSE)
        assert placement(model) == placement(plain)
        after = fatwood.stats()
        assert n < 3 or after.recordings == before.recordings
    assert not after.uncompiled
    if "casting" in name and "blocks" not in name:
        assert after.runs - before.runs == 1
    else:
        assert after.runs - before.runs > BLOCKS


class Stack(diffusers.ModelMixin):
    def __init__(self):
        super().__init__()
        blocks = (torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()) for _ in range(4))
        self.blocks = torch.nn.ModuleList(blocks)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x


def last_runs(function, x, expected):
    """How many plans the third call runs."""
    for _ in range(3):
        runs = fatwood.stats().runs
        assert_close(function(x), expected, **CLOSE)
    return fatwood.stats().runs - runs


@torch.no_grad()
@on_each_device
@pytest.mark.parametrize("is_hooked_first", [False, True])
def test_blocks_that_are_alike_share_one_plan(tmp_path, device, is_hooked_first):
    """On disk, a weight holds garbage whenever its hook has not brought it."""
    model, x = Stack(), torch.randn(2, 8, device=device)
    expected, twin = copy.deepcopy(model).to(device)(x), fatwood.compile(model, strict=True)
    offload = by_group("block_level", offload_to_disk_path=str(tmp_path), use_stream=device == "cuda")
    offload(model if is_hooked_first else twin, device)
    assert last_runs(twin, x, expected) == len(model.blocks)
    assert fatwood.stats().graphs == 1


@torch.no_grad()
def test_hooks_may_be_stacked_on_a_compiled_model():
    model, x = diffusers.ModelMixin(), torch.randn(2, 8)
    model.layer = torch.nn.Linear(8, 8)
    model.forward = model.layer.forward
    twin = fatwood.compile(model, strict=True)
    by_group("block_level")(twin, "cpu")
    twin._diffusers_hook.register_hook(diffusers.hooks.ModelHook(), "another")
    assert last_runs(twin, x, model.layer(x)) == 1


@torch.no_grad()
def test_a_function_is_compiled_whole_again_when_the_hooks_are_gone():
    model, x = Stack(), torch.randn(2, 8)
    run, expected = fatwood.compile(lambda x: model(x) * 2, strict=True), model(x) * 2
    assert last_runs(run, x, expected) == 1
    accelerate.cpu_offload(model, "cpu")
    assert last_runs(run, x, expected) == 2 * len(model.blocks)
    remove_hook_from_module(model, recurse=True)
    assert last_runs(run, x[:1], expected[:1]) == 1


@torch.no_grad()
@pytest.mark.parametrize("change", ["hook", "lossy"])
def test_a_cast_that_can_be_seen_is_left_to_its_hook(change):
    models, x, seen = [Stack()], torch.randn(2, 8), []
    models.append(copy.deepcopy(models[0]))
    twin = fatwood.compile(models[0], strict=True)
    for model in models:
        model.enable_layerwise_casting(torch.float16, torch.float32)
    assert last_runs(twin, x, models[1](x)) == 1
    for layer in (model.blocks[1][0] for model in models):
        if change == "hook":
            layer.register_forward_hook(lambda module, *_: seen.append(module.weight.dtype))
        else:
            layer._diffusers_hook.get_hook("layerwise_casting").storage_dtype = torch.float8_e5m2
    for _ in range(3):
        assert_close(twin(x), models[1](x), **CLOSE)
    assert placement(models[0]) == placement(models[1])
    assert seen == [torch.float16] * 6 * (change == "hook")


@on_each_device
@pytest.mark.parametrize("name", ["disk", "sequential", "casting"])
def test_a_gradient_passes_through_weights_that_have_gone(tmp_path, device, name):
    models = [Stack().requires_grad_(False)]
    models.append(copy.deepcopy(models[0]))
    for n, model in enumerate(models):
        on_disk = by_group("block_level", offload_to_disk_path=str(tmp_path / str(n)))
        WAYS.get(name, on_disk)(model, device)
    twin = fatwood.compile(models[0], strict=True)
    for _ in range(3):
        x = torch.randn(2, 8, device=device, requires_grad=True)
        assert_close(*(torch.autograd.grad(run(x).square().sum(), x) for run in (twin, models[1])), **CLOSE)
    assert fatwood.stats().runs


OF_PIPELINES = {
    "groups": lambda pipeline, device: pipeline.enable_group_offload(
        torch.device(device), num_blocks_per_group=1, use_stream=device == "cuda"
    ),
    "sequential": lambda pipeline, device: [
        accelerate.cpu_offload(part, device) for part in (pipeline.transformer, pipeline.vae)
    ],
}


@pytest.mark.sweep
@on_each_device
@pytest.mark.parametrize("name", OF_PIPELINES)
def test_an_offloaded_pipeline_records_nothing_after_its_third_size(name, device):
    plain = pipelines.build("FluxPipeline")
    twin = fatwood.compile(copy.deepcopy(plain), strict=True)
    for pipeline in (plain, twin):
        OF_PIPELINES[name](pipeline, device)
    recordings = []
    for turn in (0, 1, 2, 4, 5, 0):
        pictures = [
            (torch.manual_seed(turn), pipelines.draw(each, turn, device))[1] for each in (twin, plain)
        ]
        assert_close(*pictures, rtol=5e-3, atol=5e-3)
        recordings.append(fatwood.stats().recordings)
    assert (recordings[-1], fatwood.stats().uncompiled) == (recordings[2], {})
    assert fatwood.stats().runs
