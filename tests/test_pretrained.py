"""The decoding loop against eager, for pretrained models in float32. `make sweep-models` runs it."""

import functools

import numpy
import pytest
import torch
import transformers as hf

import fatwood
from generators import SETTINGS, assert_close, assert_ran_in_the_loop, seeded

pytestmark = pytest.mark.sweep

NEW_TOKENS, SEEDS = 16, 3
SAMPLES_A_SECOND = 16_000


def language_model(name, kind, texts):
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="right" if "t5" in name else "left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    return kind.from_pretrained(name, dtype=torch.float32), inputs | {"pad_token_id": tokenizer.pad_token_id}


def gpt2():
    texts = ["The quickest way to light a fire is", "Once upon a time"]
    return language_model("openai-community/gpt2", hf.AutoModelForCausalLM, texts)


def smollm2():
    text = "<|im_start|>user\nHow do I light a wood fire?<|im_end|>\n<|im_start|>assistant\n"
    return language_model("HuggingFaceTB/SmolLM2-135M-Instruct", hf.AutoModelForCausalLM, [text])


def t5():
    texts = [
        "translate English to German: Dry wood burns better than wet wood, and it makes much less smoke.",
        "translate English to French: The fire is warm.",
    ]
    return language_model("google-t5/t5-small", hf.AutoModelForSeq2SeqLM, texts)


def whisper():
    """It hears a made-up voice: the harmonics of a wavering pitch, in syllables."""
    name = "openai/whisper-tiny"
    time = numpy.arange(4 * SAMPLES_A_SECOND) / SAMPLES_A_SECOND
    phase = 2 * numpy.pi * (130 * time + 4 * numpy.sin(5 * time))
    sound = sum(numpy.sin(n * phase) * (1 + numpy.sin(n * time)) / n for n in range(1, 20))
    sound *= numpy.sin(9 * time).clip(0) / 10
    extractor = hf.AutoFeatureExtractor.from_pretrained(name)
    inputs = dict(extractor(sound, sampling_rate=SAMPLES_A_SECOND, return_tensors="pt"))
    model = hf.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    return model, inputs | {"language": "en", "task": "transcribe"}


@functools.lru_cache(maxsize=1)
def loaded(make):
    """The model, its arguments, and the tokens that it gives when it is greedy."""
    model, inputs = make()
    inputs |= {"max_new_tokens": NEW_TOKENS}
    tokens = model.generate(**inputs, min_new_tokens=NEW_TOKENS)
    return model, inputs, tokens[0, -NEW_TOKENS:].tolist()


def adapted(settings, model, likely):
    """The settings name tokens of a tiny vocabulary. These are tokens that this model would choose."""
    ends = [token for token in likely[6:10] if token not in likely[:6]]  # A reply must reach the loop.
    tokens = {
        "eos_token_id": [model.generation_config.eos_token_id, *ends],
        "suppress_tokens": likely[1:4],
        "begin_suppress_tokens": likely[:1],
    }
    settings = {name: tokens.get(name, value) for name, value in settings.items()}
    if isinstance(model, hf.WhisperForConditionalGeneration):
        settings.setdefault("min_new_tokens", 8)  # It has little to say about this sound.
        if settings.get("do_sample"):  # Its `generate` samples just if it has a temperature.
            settings.setdefault("temperature", 1.0)
    return settings


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("make", [gpt2, smollm2, t5, whisper])
def test_tokens_and_the_generator_are_eagers(make, setting):
    model, inputs, likely = loaded(make)
    arguments = inputs | adapted(SETTINGS[setting], model, likely)
    compiled = fatwood.compile(model)
    for seed in range(SEEDS):
        expected = seeded(model.generate, "cpu", seed, **arguments)
        assert_close(seeded(compiled.generate, "cpu", seed, **arguments), expected)
    assert_ran_in_the_loop(3 * SEEDS)
