"""`fatwood.export_generator`, and generating from its files."""

import concurrent.futures
import gc
import itertools
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch

import fatwood
from fatwood._generation.exported import exponential_noise
from generators import SAMPLING, SETTINGS, build, prompts
from support import mostly_swept, on_each_device

FORMATS = Path(__file__).parent / "formats"
LENGTH = 40
ENDLESS = {"eos_token_id": None}
ATTENDING = ["gpt2", "llama", "qwen3", "mistral", "gemma2", "neox", "opt", "bloom", "mixtral"]
EVERY_FILTER = {
    "do_sample": True,
    "temperature": 1.3,
    "top_k": 30,
    "top_p": 0.9,
    "min_p": 0.02,
    "repetition_penalty": 1.4,
    "suppress_tokens": [5, 6],
    "min_length": 12,
    "eos_token_id": [1, 7, 8],
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.fw"


def prompt_of(length):
    return prompts("cpu", length=length)["input_ids"]


def eagers_tokens(model, prompt, seed=0, length=LENGTH, **settings):
    """transformers' own loop. If it samples, it gets the noise that a file makes of the seed."""
    positions = itertools.count(prompt.shape[1])

    def draw(chances, num_samples):
        noise = exponential_noise(torch.tensor([seed]), next(positions), chances.shape[1])
        return (chances / noise).argmax(1, keepdim=True)

    with mock.patch.object(torch, "multinomial", draw):
        tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_length=length, **settings)
    return tokens[0, prompt.shape[1] :].tolist()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A file that samples with no end token."""
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("generator") / "llama.fw"
    fatwood.export_generator(build("llama"), path, max_length=LENGTH, **SAMPLING | ENDLESS)
    return path


@on_each_device
@pytest.mark.parametrize("name", mostly_swept(ATTENDING, "mistral"))
def test_greedy_tokens_are_eagers(name, device, path):
    model = build(name, tie_word_embeddings=False)  # With tied ones, some models repeat a token.
    fatwood.export_generator(model, path, max_length=LENGTH, **ENDLESS)
    loaded, seen = fatwood.load(path, device), set()
    for length in (6, 1, 2, 20, LENGTH - 1, 6):
        expected = eagers_tokens(model, prompt_of(length), **ENDLESS)
        assert loaded.generate(prompt_of(length)) == expected
        seen.update(expected)
    assert len(seen) > 6


@on_each_device
@pytest.mark.parametrize(
    "name",
    mostly_swept(["top_k", "top_p", "min_p", "penalty", "several_ends", "every_filter"], "every_filter"),
)
def test_settings_act_as_in_eager(name, device, path):
    model, settings = build("gpt2"), SETTINGS.get(name, EVERY_FILTER)
    fatwood.export_generator(model, path, max_length=LENGTH, **settings)
    loaded = fatwood.load(path, device)
    for seed in range(-1, 5):
        expected = eagers_tokens(model, prompt_of(5 + seed), seed, **settings)
        assert loaded.generate(prompt_of(5 + seed), seed=seed) == expected
        assert expected != eagers_tokens(model, prompt_of(5 + seed))


@on_each_device
def test_the_generation_config_is_honoured_wherever_the_model_is(device, path):
    model = build("llama", device)
    model.generation_config.update(**EVERY_FILTER, max_new_tokens=3, cache_implementation="static")
    fatwood.export_generator(fatwood.compile(model), path, max_length=LENGTH, top_k=4)
    expected = eagers_tokens(model.cpu(), prompt_of(6), 9, top_k=4, max_new_tokens=None)
    assert fatwood.load(path, device).generate(prompt_of(6), seed=9) == expected
    assert len(expected) > 3


@on_each_device
def test_a_long_prompt_is_read_in_chunks_and_a_long_text_takes_several_loops(device, path):
    model, length = build("gemma2", max_position_embeddings=2200), 2200
    fatwood.export_generator(model, path, max_length=length, **SAMPLING | ENDLESS)
    expected = eagers_tokens(model, prompt_of(1025), 3, length, **SAMPLING | ENDLESS)
    assert fatwood.load(path, device).generate(prompt_of(1025), seed=3) == expected


@pytest.mark.parametrize("name", mostly_swept(["llama", "mistral"], "llama"))
def test_views_of_the_cache_are_proven_to_be_in_range(name, path):
    """One that may not be wraps around at the cache's length, and has to be copied at each step."""
    fatwood.export_generator(build(name), path, max_length=LENGTH + 1)
    assert b"attention(" in path.read_bytes()
    assert re.findall(rb"= view\(.*mod\(.*, %d\)" % (LENGTH + 1), path.read_bytes()) == []


@on_each_device
def test_a_generator_of_version_1_gives_what_eager_gave(device):
    """It has a sliding window, and samples with `cutoff`. Never write it anew."""
    sample = numpy.load(FORMATS / "version-1-generator.npz")
    loaded = fatwood.load(FORMATS / "version-1-generator.fw", device)
    assert loaded.generate(sample["prompt"], seed=7) == sample["tokens"].tolist()


def test_the_noise_is_exponential_and_never_recurs():
    rows = torch.cat(
        [exponential_noise(torch.tensor([seed]), position, 50_000) for seed in (0, 1) for position in (1, 2)]
    ).double()
    quantiles = (torch.arange(50_000) + 0.5) / 50_000
    assert (1 - (-rows).exp().sort().values.flip(1) - quantiles).abs().max() < 0.01
    shifted = torch.cat([rows[:, 1:], rows[:, :-1]])
    assert (shifted.corrcoef() - torch.eye(8)).abs().max() < 0.02
    assert rows.min() > 0


@on_each_device
def test_a_callback_gets_each_token_and_may_stop_or_raise(llama, device):
    loaded = fatwood.load(llama, device)
    seen = []
    whole = loaded.generate([3, 4], seed=1, on_token=seen.append)
    assert seen == whole
    assert len(whole) == LENGTH - 2
    for count in (1, 2, 9):
        assert loaded.generate([3, 4], count, seed=1) == whole[:count]
        answers = iter([0] * (count - 1) + [False])
        assert loaded.generate([3, 4], seed=1, on_token=lambda _, a=answers: next(a)) == whole[:count]
        with pytest.raises(KeyboardInterrupt):
            loaded.generate([3, 4], on_token=mock.Mock(side_effect=[*[None] * count, KeyboardInterrupt]))
    assert loaded.generate(numpy.array([3, 4], "i4"), 1000, seed=1) == whole
    assert loaded.generate([3, 4]) != loaded.generate([3, 4])


@on_each_device
def test_a_callback_may_use_other_instances_but_not_its_own(llama, device):
    loaded = fatwood.load(llama, device)
    expected = loaded.generate([3], 6, seed=1)

    def meddle(_):
        assert loaded.copy().generate([3], 6, seed=1) == expected
        gc.collect()
        with pytest.raises(ValueError, match="cannot use the instance that is generating"):
            loaded.generate([3])

    assert loaded.generate([3], 6, seed=1, on_token=meddle) == expected


@on_each_device
def test_threads_generate_from_one_model(llama, device):
    loaded = fatwood.load(llama, device)

    def text(seed):
        return (loaded.copy() if seed % 2 else loaded).generate(prompt_of(1 + seed), seed=seed)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(text, range(24))) == list(map(text, range(24)))


def test_generating_needs_no_pytorch(llama):
    code = f"import sys; sys.modules['torch'] = None; import fatwood; print(fatwood.load({str(llama)!r})"
    printed = subprocess.check_output([sys.executable, "-c", code + ".generate([3], seed=1))"], text=True)
    assert printed.strip() == str(fatwood.load(llama).generate([3], seed=1))


def test_a_bad_request_is_told_what_is_wrong(llama):
    loaded = fatwood.load(llama)
    assert "generates up to 40 tokens" in str(loaded)
    for arguments, message in [
        (([],), "at least one token"),
        (([3] * LENGTH,), "has 40 tokens, and leaves no room within the model's max_length of 40"),
        (([3, 96],), "token 1 of the prompt is 96, and must be from 0 to 95"),
        (([-1],), "token 0 of the prompt is -1"),
        (([[3], [4]],), r"one sequence of integers, not int64\[2, 1\]"),
        (([3.5],), "one sequence of integers"),
        (("text",), "one sequence of integers"),
        (([3], 0), "at least 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            loaded.generate(*arguments)
    with pytest.raises(ValueError, match="no generator"):
        fatwood.load(FORMATS / "version-1.fw").generate([3])


@on_each_device
def test_probabilities_of_nan_are_an_error(device, path):
    model = build("gpt2")
    model.transformer.wpe.weight.data[9] = torch.nan
    fatwood.export_generator(model, path, max_length=LENGTH, **EVERY_FILTER | ENDLESS | {"min_length": 0})
    loaded, seen = fatwood.load(path, device), []
    with pytest.raises(RuntimeError, match="hold NaN"):
        loaded.generate([3, 4], seed=0, on_token=seen.append)
    assert loaded.generate([3, 4], 8, seed=0) == seen


@pytest.mark.parametrize(
    ("name", "changes", "settings", "reason"),
    [
        ("t5", {}, {}, "has an encoder"),
        ("mamba", {}, {}, "not full or sliding attention|cache of its own"),
        ("lfm2", {}, {}, "not full or sliding attention|cache of its own"),
        ("llama", {}, {"num_beams": 2}, "uses beam search"),
        ("llama", {}, {"num_return_sequences": 2, "do_sample": True}, "returns several sequences"),
        ("llama", {}, {"no_repeat_ngram_size": 2}, "bans repeated n-grams"),
        ("llama", {}, {"min_new_tokens": 2}, "sets min_new_tokens"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, "branches on the value"),
    ],
)
def test_what_a_file_cannot_do_is_refused(name, changes, settings, reason, path):
    with pytest.raises(fatwood.UnsupportedError, match=f"as a generator, since it .*({reason})"):
        fatwood.export_generator(build(name, **changes), path, max_length=LENGTH, **settings)
    assert not path.exists()


def test_a_model_that_branches_on_the_length_is_refused(path):
    model = build("llama")
    model.model.norm.register_forward_hook(lambda _, __, x: x * 2 if x.shape[1] > 30 else x)
    with pytest.raises(fatwood.UnsupportedError, match="another path for 39 tokens at position 1"):
        fatwood.export_generator(model, path, max_length=LENGTH)


def test_bad_arguments_of_an_export(path):
    with pytest.raises(TypeError, match="not Linear"):
        fatwood.export_generator(torch.nn.Linear(2, 2), path, max_length=LENGTH)
    with pytest.raises(ValueError, match="from 16 to this model's 1024, and is 1025"):
        fatwood.export_generator(build("gpt2"), path, max_length=1025)
    with pytest.raises(ValueError, match="training mode"):
        fatwood.export_generator(build("gpt2").train(), path, max_length=LENGTH)
    with pytest.raises(TypeError, match="max_new_tokens"):
        fatwood.export_generator(build("gpt2"), path, max_length=LENGTH, max_new_tokens=3)
    with pytest.raises(ValueError, match="temprature"):
        fatwood.export_generator(build("gpt2"), path, max_length=LENGTH, temprature=0.5)
