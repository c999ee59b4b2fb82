"""What the sweep of models has found in `generate`: processors that count, no cache, and caches with more."""

import concurrent.futures
import random

import pytest
import torch
import transformers as hf

import fatwood
from fatwood._bridge import linear_scan
from generators import assert_close, assert_generates_as_eager, assert_ran_in_the_loop, build, prompts, seeded
from support import mostly_swept, on_each_device
from zoo import language

OUTPUTS = {"return_dict_in_generate": True, "output_scores": True}


def settle(model, device, lengths=(6, 9), rows=2, **settings):
    """Returns the count of recordings."""
    compiled = fatwood.compile(model)
    for length in lengths:
        arguments = prompts(device, rows, length) | OUTPUTS | {"max_new_tokens": 8} | settings
        assert_generates_as_eager(compiled.generate, model.generate, device, seeds=1, **arguments)
    assert_ran_in_the_loop(len(lengths) * 5)
    return fatwood.stats().recordings


@on_each_device
def test_a_processor_that_acts_at_one_length_needs_no_recording_for_it(device):
    model = build("llama", device, num_hidden_layers=1)
    settings = {"forced_eos_token_id": [5, 7], "begin_suppress_tokens": list(range(3, 80))}
    assert settle(model, device, eos_token_id=None, **settings) == 3


def test_a_forced_token_that_the_vocabulary_lacks_is_an_error_when_it_is_due():
    compiled = fatwood.compile(build("llama", num_hidden_layers=1))
    with pytest.raises(IndexError):
        compiled.generate(**prompts("cpu"), max_new_tokens=6, eos_token_id=None, forced_eos_token_id=96)


@on_each_device
@pytest.mark.parametrize(
    "size", [pytest.param(1, marks=pytest.mark.sweep), pytest.param(2, marks=pytest.mark.sweep), 3]
)
def test_repeated_ngrams_are_banned_in_the_loop(size, device):
    model = build("bart", device)
    allowed = {"suppress_tokens": list(range(6 if size > 1 else 30, 96)), "eos_token_id": None}
    source = torch.randint(3, 6, (2, 9), device=device)
    bans = {"no_repeat_ngram_size": size, "encoder_no_repeat_ngram_size": size + (size > 1)}
    settle(model, device, lengths=(9,), input_ids=source, forced_bos_token_id=4, **allowed, **bans)
    assert fatwood.stats().fallbacks == {}


@on_each_device
@pytest.mark.parametrize("is_early", mostly_swept([False, True], False))
def test_a_step_whose_branch_changes_midway_stays_in_the_loop_and_draws_once(is_early, device):
    """An early check is a plan of its own. A late one ends a step that has drawn already."""
    model, generator = build("llama", device, num_hidden_layers=1), random.Random()

    def branch(_module, _inputs, x):
        if not is_early:  # A mask of constants gives no size that depends on data.
            x = (
                x * generator.uniform(0.5, 2)
                + x[..., torch.arange(x.shape[-1], device=device) % 3 == 0].mean()
            )
        return -x if x[0, -1, 0] > 0 else x

    (model.model.embed_tokens if is_early else model.model.norm).register_forward_hook(branch)

    def outcome(generate):
        generator.seed(0)
        settings = OUTPUTS | {"do_sample": True, "max_new_tokens": 24, "eos_token_id": None}
        return seeded(generate, device, **prompts(device), **settings), generator.random()

    generate = fatwood.compile(model).generate
    for _ in range(2):
        assert_close(outcome(generate), outcome(model.generate))
    assert_ran_in_the_loop(36)


@on_each_device
def test_a_model_that_draws_only_in_some_later_steps_does_so_before_the_choice(device, monkeypatch):
    """It holds in a process with one thread, and a worker of pytest-xdist has an idle second one."""
    monkeypatch.setattr("fatwood._capture.loop.other_threads", list)
    model = build("llama", device, num_hidden_layers=1)

    def steer(_module, _inputs, x):
        return x + torch.randn_like(x) if x.shape[1] == 1 and x[0, 0, 0] > 0 else x

    def outcome(generate):
        settings = OUTPUTS | {"do_sample": True, "max_new_tokens": 16, "eos_token_id": None}
        return seeded(generate, device, **prompts(device), **settings), torch.rand(1, device=device)

    model.model.norm.register_forward_hook(steer)
    assert_close(outcome(fatwood.compile(model, strict=True).generate), outcome(model.generate))
    assert fatwood.stats().runs >= 10


@on_each_device
def test_a_model_with_no_cache_reads_all_its_tokens_in_the_loop(device):
    model = build("bloom", device, n_layer=1)
    assert settle(model, device, use_cache=False, eos_token_id=None) == 3


@on_each_device
@pytest.mark.parametrize(
    "name",
    [
        "MiniMaxForCausalLM",
        "DeepseekV32ForCausalLM",
        pytest.param("DeepseekV4ForCausalLM", marks=pytest.mark.sweep),
    ],
)
def test_states_that_a_step_replaces_stay_in_the_loop_and_end_as_in_eager(name, device):
    if not hasattr(hf.cache_utils, "DynamicCompressedLayer"):
        pytest.skip("this transformers keeps them in another way")
    settle(language.build(name).to(device), device, lengths=(9,), eos_token_id=None)
    assert fatwood.stats().fallbacks == {}


@on_each_device
@pytest.mark.parametrize("name", ["MambaForCausalLM", "Lfm2MoeForCausalLM"])
def test_a_recurrent_model_reads_any_prompt_with_one_plan_while_another_thread_lives(name, device):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int)
        assert settle(language.build(name).to(device), device, lengths=(6, 9, 37, 8), eos_token_id=None) == 3
    assert not any("linear_scan" in name for name in fatwood.stats().fallbacks)


def test_only_a_scan_of_linear_maps_is_taken_for_one():
    pair = torch.rand(2, 5, 3), torch.randn(2, 5, 3)
    with torch.no_grad():
        products, states = linear_scan.scan(lambda x, y: (y[0] * x[0], y[1] + x[1] * y[0]), pair, -2)
        assert linear_scan.scan(lambda x, y: (x[0] * y[0], x[0] * y[1] + x[1]), pair, 1) is None
        assert linear_scan.scan(lambda x, y: (x[0] * y[0], x[1].maximum(y[1])), pair, 1) is None
    torch.testing.assert_close(states, products * (pair[1] / products).cumsum(1))


def test_keys_that_tie_in_sparse_attention_are_chosen_as_in_eager():
    """The keys of a repeated token have the same score, and only the best 24 are kept."""
    tokens = torch.tensor([[5, 6, 7] * 10])
    arguments = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "eos_token_id": None}
    settle(language.build("DogeForCausalLM"), "cpu", lengths=(30,), **arguments)


@torch.library.custom_op("unusual_generation::add_noise", mutates_args=())
def add_noise(x: torch.Tensor) -> torch.Tensor:
    return x + torch.randn_like(x)


add_noise.register_fake(torch.empty_like)


def test_a_step_that_is_tried_again_takes_back_what_a_custom_operator_drew():
    model = build("llama", "cpu", num_hidden_layers=1)

    def steer(_module, _inputs, x):
        x = add_noise(x)
        return x if x[0, 0, 0] > -1 else -x

    def outcome(generate):
        return seeded(generate, "cpu", **prompts("cpu"), max_new_tokens=24, eos_token_id=None), torch.rand(1)

    model.model.norm.register_forward_hook(steer)
    assert_close(outcome(fatwood.compile(model, strict=True).generate), outcome(model.generate))
    assert fatwood.stats().runs >= 10
