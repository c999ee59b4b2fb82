"""The ways into a compiled model other than its `forward`, and the helpers of libraries on the way."""

import copy
import inspect
import weakref

import accelerate
import diffusers
import peft
import pytest
import tokenizers
import torch
import transformers
from accelerate.hooks import remove_hook_from_module
from diffusers.models.transformers.transformer_qwenimage import QwenEmbedRope
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import compile_compatible_method_lru_cache

import fatwood
from fatwood._capture import recording
from support import mostly_swept, on_each_device

SMALL = {"vocab_size": 99, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SMALL["num_attention_heads"] = 2


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(8, 4), nn.Linear(4, 8)

    def decode(self, z, scale=1):
        """Decodes."""
        return self.decoder(z).tanh() * scale

    def forward(self, x):
        return self.decode(self.encoder(x))

    def generate(self, x, steps):
        for _ in range(steps):
            x = self(x)
        return x

    def itself(self):
        return self


def runs_of(function, *args, **kwargs):
    """The result of a call, and how many plans it ran. It may neither record nor run as Python."""
    before = fatwood.stats()
    result = function(*args, **kwargs)
    assert (fatwood.stats().recordings, fatwood.stats().uncompiled) == (before.recordings, {})
    return result, fatwood.stats().runs - before.runs


def test_another_method_has_its_modules_compiled():
    model, z = Autoencoder(), torch.randn(2, 4)
    twin = fatwood.compile(model, strict=True)
    twin.decode(z)
    assert_close(runs_of(twin.decode, z, scale=2), (model.decode(z, 2), 1))


def test_a_method_that_loops_over_the_model_shares_its_recording():
    model, x = Autoencoder().requires_grad_(False), torch.randn(2, 8)
    twin = fatwood.compile(model, strict=True)
    twin(x)
    assert_close(runs_of(twin.generate, x, 5), (model.generate(x, 5), 5))


def test_a_method_stays_a_method():
    twin = fatwood.compile(Autoencoder())
    assert twin.itself() is twin
    assert twin.decode == weakref.WeakMethod(twin.decode)()
    assert (str(inspect.signature(twin.decode)), twin.decode.__doc__) == ("(z, scale=1)", "Decodes.")


def test_a_method_that_is_replaced_later_is_followed(monkeypatch):
    twin, z = fatwood.compile(Autoencoder()), torch.randn(2, 4)
    outer = fatwood.compile(lambda z: twin.decode(z) + 1, strict=True)
    outer(z)
    assert runs_of(outer, z)[1] == 1
    monkeypatch.setattr(Autoencoder, "decode", lambda _, z: -z)
    assert_close([twin.decode(z), outer(z), outer(z)], [-z, 1 - z, 1 - z])


def test_peft_passes_on_a_method_of_its_base():
    config = peft.LoraConfig(target_modules=["decoder"], init_lora_weights=False)
    model, z = peft.get_peft_model(Autoencoder(), config), torch.randn(2, 4)
    twin = fatwood.compile(model, strict=True)
    twin.decode(z)
    assert_close(runs_of(twin.decode, z), (model.decode(z), 1))


@pytest.mark.sweep
def test_the_encoder_and_the_loop_of_a_peft_model_are_compiled():
    config = transformers.T5Config(vocab_size=99, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    config.decoder_start_token_id = 0
    adapter = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", init_lora_weights=False)
    model = peft.get_peft_model(transformers.T5ForConditionalGeneration(config), adapter).eval()
    twin = fatwood.compile(model, strict=True)
    request = {"input_ids": torch.randint(3, 99, (1, 5)), "max_new_tokens": 5, "min_new_tokens": 5}
    for _ in range(2):
        twin.generate(**request)
    # The encoder, and one for each token.
    assert_close(runs_of(twin.generate, **request), (model.generate(**request), 6))


@pytest.mark.sweep
def test_a_static_cache_needs_no_recording_for_a_new_length():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)).eval()
    twin = fatwood.compile(copy.deepcopy(model), strict=True)
    request = {"max_new_tokens": 3, "min_new_tokens": 3, "cache_implementation": "static"}
    *earlier, prompt = (torch.randint(3, 99, (1, length)) for length in (5, 9, 13, 17))
    for tokens in earlier:
        twin.generate(tokens, **request)
    assert_close(runs_of(twin.generate, prompt, **request), (model.generate(prompt, **request), 3))


@on_each_device
@pytest.mark.parametrize("is_hooked_first", [False, True])
def test_offloading_hooks_come_and_go_around_one_plan(device, is_hooked_first):
    model, x = Autoencoder().requires_grad_(False), torch.randn(2, 8, device=device)
    expected = copy.deepcopy(model).to(device)(x)
    twin = fatwood.compile(model, strict=True)
    for image in range(5):
        remove_hook_from_module(hooked := model if is_hooked_first else twin, recurse=True)
        _, hook = accelerate.cpu_offload_with_hook(hooked, device)
        assert_close(twin(x) if image < 2 else runs_of(twin, x)[0], expected)
        hook.offload()
    assert fatwood.stats().runs >= 3


class Denoising(diffusers.DiffusionPipeline):
    def __init__(self, unet):
        super().__init__()
        self.register_modules(unet=unet)

    @torch.no_grad()
    def __call__(self, x, steps):
        for _ in self.progress_bar(range(steps)):
            x = x - self.unet(x)
        return x


def test_a_pipeline_is_still_the_pipeline():
    pipeline, x = Denoising(Autoencoder()), torch.randn(2, 8)
    twin = fatwood.compile(pipeline, strict=True)
    twin.set_progress_bar_config(disable=True)
    twin.unet = Autoencoder()
    assert isinstance(twin, Denoising)
    assert twin.components == pipeline.components
    accelerate.cpu_offload_with_hook(twin.unet, "cpu")
    twin(x, 1)
    assert_close(runs_of(twin, x, 3), (pipeline(x, 3), 3))


@pytest.mark.parametrize("is_too_long", mostly_swept([False, True], False))
@torch.no_grad()
def test_a_method_that_diffusers_marks_is_one_plan_unless_it_is_too_long(is_too_long, monkeypatch):
    vae = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2, mid_block_add_attention=False)
    if is_too_long:
        monkeypatch.setattr(recording, "MOST_TENTATIVE_OPERATORS", 8)
    compiled, x = fatwood.compile(vae.eval(), strict=True), torch.randn(1, 3, 4, 4)
    for _ in range(2):
        compiled.encode(x)
    found, runs = runs_of(compiled.encode, x)
    assert_close(found.latent_dist.std, vae.encode(x).latent_dist.std)
    assert runs == 1 + is_too_long  # The encoder, and the convolution after it.


@pytest.fixture
def tokenize():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "c": 2}, unk_token="a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    return lambda word: tokenizer([word], return_tensors="pt")


def test_a_tokenizers_result_is_an_argument_like_a_dict(tokenize):
    run = fatwood.compile(lambda batch: batch["input_ids"] * 2 + dict(**batch)["attention_mask"], strict=True)
    run(tokenize("b"))
    assert_close(runs_of(run, tokenize("c")), (torch.tensor([[5]]), 1))


def test_the_native_part_of_a_tokenizers_result_is_not_replayed(tokenize):
    run = fatwood.compile(lambda batch: batch["attention_mask"] * batch[0].ids[0])
    assert [int(run(tokenize(word))) for word in "bcb"] == [1, 2, 1]


def test_a_memoized_helper_of_transformers_is_recorded_through():
    @compile_compatible_method_lru_cache(maxsize=1)
    def positions(mask):
        return mask.float().cumsum(0) * scale

    def function(x):
        return x + positions(x > 0)

    run, scale = fatwood.compile(function, strict=True), 1
    for length in (4, 5):
        run(torch.randn(length))
    expected = function(x := torch.randn(7))  # It changes the cache.
    assert_close(runs_of(run, x), (expected, 1))
    scale = 2
    assert_close(run(x), function(x))


def test_recordings_are_counted_and_timed():
    run = fatwood.compile(lambda x: x + 1)
    for length in (2, 2, 3, 4, 5):
        run(torch.ones(length))
    assert (fatwood.stats().recordings, fatwood.stats().runs) == (2, 3)
    assert fatwood.stats().recording_seconds > 0


def test_a_memoized_method_of_diffusers_is_recorded_without_its_cache():
    rope = QwenEmbedRope(theta=100, axes_dim=[4, 4, 4]).requires_grad_(False)
    embed = fatwood.compile(lambda x: rope((1, *x.shape), x.device, 3)[0].real + 1, strict=True)
    for size in (3, 4), (5, 7):
        embed(torch.ones(size))
    assert_close(runs_of(embed, torch.ones(4, 9)), (embed.__wrapped__(torch.ones(4, 9)), 1))
