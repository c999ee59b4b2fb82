"""transformers' `generate`, whose loop is one plan that repeats."""

import copy
import io
import queue
import signal
import sys
import threading
from types import MethodType

import peft
import pytest
import torch
import transformers as hf

import fatwood
from fatwood._capture import loop
from fatwood._generation.noise import Noise
from fatwood._integrations.transformers import sampling
from generators import (
    MODELS,
    SETTINGS,
    assert_close,
    assert_generates_as_eager,
    assert_ran_in_the_loop,
    build,
    contents,
    prompts,
    seeded,
)
from support import mostly_swept, needs_gpu, on_each_device

EXACTLY = {"min_new_tokens": 30, "max_new_tokens": 30}
STATIC = {"cache_implementation": "static", "disable_compile": True}
WITH_CACHE = {"return_dict_in_generate": True}


def check(model, device, rows, steps, **settings):
    arguments = prompts(device, rows) | {"max_new_tokens": 30} | settings
    model.generate(**arguments)  # transformers installs its hooks for outputs at their first use.
    assert_generates_as_eager(fatwood.compile(model).generate, model.generate, device, **arguments)
    assert_ran_in_the_loop(steps)
    assert fatwood.stats().fallbacks == {}
    assert fatwood.stats().cuda_graph_runs >= (steps if device == "cuda" else 0)


@on_each_device
@pytest.mark.parametrize("name", ["llama", "mamba", "t5"])
def test_each_architecture_with_all_settings_and_padding(name, device):
    check(build(name, device), device, 3, 15, **SETTINGS["all"])


@pytest.mark.sweep
@on_each_device
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_with_each_setting(name, setting, device):
    rows = 1 if setting in ("greedy", "temperature") else 3
    check(build(name, device), device, rows, 4, **{"min_new_tokens": 4} | SETTINGS[setting])


@on_each_device
@pytest.mark.parametrize("name", mostly_swept(["llama", "mistral"], "llama"))
def test_a_static_cache_ends_as_in_eager(name, device):
    settings = SETTINGS["several_ends"] | {"min_new_tokens": 14}
    check(build(name, device), device, 3, 20, **settings, **STATIC, **WITH_CACHE)


@pytest.mark.sweep
@on_each_device
def test_attentions_are_returned_for_each_step(device):
    model = build("llama", device, attn_implementation="eager")
    check(model, device, 1, 60, **EXACTLY, **WITH_CACHE, output_attentions=True)


def python_calls(function):
    events = []
    sys.setprofile(lambda _frame, event, _argument: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return events.count("call")


@on_each_device
@pytest.mark.parametrize("name", mostly_swept([*MODELS, "static"], "llama"))
def test_the_python_calls_do_not_grow_with_the_tokens(name, device):
    model = build(name.replace("static", "llama"), device)
    generate = fatwood.compile(model.generate)
    rows = 2 if (name, device) == ("mixtral", "cpu") else 3  # With more, ATen multiplies its experts.
    arguments = prompts(device, rows) | SETTINGS["all"] | {"output_hidden_states": False}

    def count(tokens):
        given = arguments | {"min_new_tokens": tokens, "max_new_tokens": tokens}
        if name == "static":
            given["past_key_values"] = hf.StaticCache(config=model.config, max_cache_len=256)
        return python_calls(lambda: generate(**given))

    for tokens in (20, 200) * 4:
        count(tokens)
    # A single call may meet new addresses, and then makes one more CUDA graph.
    assert min(count(200) for _ in range(2)) <= min(count(20) for _ in range(2))


@on_each_device
@pytest.mark.parametrize("name", mostly_swept(["llama", "mistral", "mamba"], "llama"))
def test_a_later_turn_uses_the_cache_of_an_earlier_one(name, device):
    model = build(name, device)
    settings = SETTINGS["several_ends"] | WITH_CACHE | {"min_new_tokens": 8, "max_new_tokens": 30}

    def converse(first, second):
        reply = first(**prompts(device), **settings)
        cache = next(value for key, value in reply.items() if key != "sequences")
        key = "cache_params" if name == "mamba" else "past_key_values"
        ids = torch.cat([reply.sequences, prompts(device, length=4)["input_ids"]], 1)
        return second(input_ids=ids, attention_mask=torch.ones_like(ids), **{key: cache}, **settings)

    compiled = fatwood.compile(model).generate
    expected = seeded(lambda: converse(model.generate, model.generate), device)
    for second in (compiled, model.generate, compiled):
        assert_close(seeded(lambda second=second: converse(compiled, second), device), expected)
    assert fatwood.stats().loop_runs >= 15


@on_each_device
@pytest.mark.parametrize("name", mostly_swept(["llama", "mistral"], "mistral"))
def test_buffers_that_run_out_of_room_are_enlarged(name, device, monkeypatch):
    monkeypatch.setattr(sampling, "LEAST_ROOM", 16)
    check(build(name, device), device, 3, 350, min_new_tokens=150, max_new_tokens=150, **WITH_CACHE)


@pytest.mark.sweep
@on_each_device
def test_new_lengths_and_settings_need_no_new_plans(device):
    model = build("llama", device)
    generate = fatwood.compile(model.generate)
    for n in range(10):
        if n == 6:
            graphs = fatwood.stats().graphs
        settings = {"do_sample": True, "temperature": 0.5 + n / 10, "repetition_penalty": 1.1 + n / 10}
        settings |= {"top_k": 60 - 3 * n, "top_p": 0.95 - n / 50, "min_p": 0.01 + n / 100}
        lengths = {"min_new_tokens": 5 + 20 * n, "max_new_tokens": 9 + 23 * n}
        arguments = prompts(device, 2 + n % 3, 4 + n) | settings | lengths
        assert_generates_as_eager(generate, model.generate, device, seeds=1, **arguments)
    assert fatwood.stats().graphs <= graphs + (device == "cuda")  # A long prompt may get another kernel.
    assert_ran_in_the_loop(900)


class Recorder:
    def __init__(self, on_token=lambda count: None):
        self.seen, self._on_token = [], on_token

    def put(self, tokens):
        self.seen.append(tokens)
        self._on_token(len(self.seen))

    def end(self):
        self.seen.append("end")


@on_each_device
def test_a_streamer_gets_each_token_and_no_more(device):
    model, streamers = build("llama", device), [Recorder(), Recorder()]
    arguments = prompts(device, 3) | SETTINGS["several_ends"] | {"max_new_tokens": 60}
    for generate, streamer in zip((fatwood.compile(model).generate, model.generate), streamers, strict=True):
        for seed in range(3):
            seeded(generate, device, seed, streamer=streamer, **arguments)
    assert_close(streamers[0].seen, streamers[1].seen)
    assert_ran_in_the_loop(10)


@on_each_device
@pytest.mark.parametrize("name", mostly_swept(["llama", "mamba"], "llama"))
def test_a_streamer_may_change_the_model_and_the_processors(name, device):
    def run(wrap):
        torch.manual_seed(0)
        model, warper = build(name, device), hf.TemperatureLogitsWarper(1.0)
        weight = model.get_output_embeddings().weight
        changes = {
            6: lambda: setattr(warper, "temperature", 0.2),
            10: lambda: weight.neg_(),
            14: lambda: setattr(weight, "data", weight.roll(1, 0)),
            18: lambda: model.get_output_embeddings().register_forward_hook(lambda _m, _x, y: y.flip(-1)),
        }
        streamer = Recorder(lambda count: changes.get(count, list)())
        settings = SETTINGS["several_ends"] | {"eos_token_id": [1, 5, 6], "max_new_tokens": 30}
        settings |= {
            "logits_processor": [warper],
            "streamer": streamer,
            "return_dict_in_generate": name == "llama",
        }
        return seeded(wrap(model).generate, device, **prompts(device, 8), **settings), streamer.seen

    assert_close(run(fatwood.compile), run(lambda model: model))
    assert_ran_in_the_loop(20)


@pytest.fixture
def runs_ahead(device, monkeypatch):
    """A GPU does by itself. The CPU's generator cannot step back, so its state is kept before each draw."""
    if device == "cuda":
        return
    states, start = [], Noise.__init__

    def draw(tensor):
        states.append(torch.get_rng_state())
        return torch.Tensor.exponential_(tensor)

    def keep_states(noise, *arguments):
        start(noise, *arguments)
        noise.tensor.exponential_ = MethodType(draw, noise.tensor)

    monkeypatch.setattr(loop, "ASYNCHRONOUS", ("cpu", "cuda"))
    monkeypatch.setattr(Noise, "__init__", keep_states)
    monkeypatch.setattr(Noise, "take_back_last", lambda _noise, _draws: torch.set_rng_state(states[-1]))


@on_each_device
@pytest.mark.usefixtures("runs_ahead")
@pytest.mark.parametrize("act", mostly_swept(["draws", "seeds"], "draws"))
def test_a_streamer_may_first_use_the_generator_in_mid_reply(act, device):
    model = build("llama", device, num_hidden_layers=1)

    def run(generate, when):
        def use_generator(count):
            if count == when:
                drawn.append(
                    torch.rand(1, device=device) if act == "draws" else torch.manual_seed(7).initial_seed()
                )

        drawn, settings = [], {"do_sample": True, "min_new_tokens": 9, "eos_token_id": list(range(1, 95))}
        arguments = prompts(device) | settings | {"max_new_tokens": 30, "streamer": Recorder(use_generator)}
        return seeded(generate, device, **arguments), drawn

    generate = fatwood.compile(model).generate
    for when in (7, 8, 11):  # The last is the end token's.
        assert_close(run(generate, when), run(model.generate, when))
    assert_ran_in_the_loop(20)


@on_each_device
@pytest.mark.usefixtures("runs_ahead")
@pytest.mark.parametrize("streamer", ["listens", "writes", "draws"])
@pytest.mark.parametrize("cache", [{}, STATIC], ids=["dynamic", "static"])
def test_a_step_too_many_leaves_no_trace(cache, streamer, device):
    model = build("llama", device, num_hidden_layers=1)
    acts = {
        "listens": list,
        "writes": lambda: model.lm_head.weight.mul_(1),
        "draws": lambda: torch.rand(1, device=device),
    }
    settings = SETTINGS["several_ends"] | SETTINGS["outputs"] | cache | {"min_new_tokens": 5}
    arguments = (
        prompts(device, 3)
        | settings
        | {"max_new_tokens": 30, "streamer": Recorder(lambda _: acts[streamer]())}
    )
    assert_generates_as_eager(fatwood.compile(model).generate, model.generate, device, **arguments)
    assert_ran_in_the_loop(12)
    assert fatwood.stats().fallbacks == {}
    assert fatwood.stats().loop_runs < 90 or streamer == "writes"


def test_a_streamer_that_reads_the_cache_is_told_why_it_cannot():
    model, cache = build("llama"), hf.DynamicCache()
    for read in (cache.get_seq_length, lambda: copy.deepcopy(cache)):
        cache.crop(-cache.get_seq_length())
        streamer = Recorder(lambda count, read=read: count == 5 and read())
        with pytest.raises(RuntimeError, match="is using this cache"):
            fatwood.compile(model).generate(
                **prompts("cpu"), **EXACTLY, past_key_values=cache, streamer=streamer
            )


@on_each_device
def test_a_model_that_draws_does_so_before_each_token_is_sampled(device):
    model = build("gpt2", device, n_layer=1).train()
    arguments = prompts(device, 3) | {"max_new_tokens": 8, "do_sample": True}
    assert_generates_as_eager(fatwood.compile(model).generate, model.generate, device, **arguments)
    assert fatwood.stats().runs >= 15


@pytest.mark.skipif(hf.__version__.startswith("5.17"), reason="it gives the hidden states of all layers")
def test_the_hidden_states_of_some_layers():
    check(build("llama"), "cpu", 1, 80, **EXACTLY, **WITH_CACHE, output_hidden_states=[1])


@pytest.mark.parametrize("replaced", ["processor", "multinomial"])
def test_what_has_been_replaced_is_not_taken_for_the_original(replaced, monkeypatch):
    if replaced == "processor":
        monkeypatch.setattr(hf.TopKLogitsWarper, "__call__", lambda self, input_ids, scores: -scores)
    else:
        monkeypatch.setattr(torch, "multinomial", lambda chances, num_samples: chances.argmin(1, True))
    model, arguments = build("llama"), prompts("cpu") | {"max_new_tokens": 4, "do_sample": True, "top_k": 3}
    assert_generates_as_eager(fatwood.compile(model).generate, model.generate, "cpu", seeds=1, **arguments)
    assert ["has its loop in Python" in text for text in fatwood.stats().uncompiled] == [True]


def test_a_streamer_runs_with_the_callers_settings():
    model, types = build("llama"), []
    model.model.norm.register_forward_hook(lambda _module, _inputs, x: torch.special.i0e(x))  # It falls back.
    streamer = Recorder(lambda _: types.append((torch.ones(2, 2) @ torch.ones(2, 2)).dtype))
    with torch.autocast("cpu"):
        fatwood.compile(model).generate(**prompts("cpu"), **EXACTLY, streamer=streamer)
    assert set(types) == {torch.bfloat16}
    assert fatwood.stats().fallbacks
    assert_ran_in_the_loop(25)


def test_a_report_has_the_step_of_the_loop():
    report = fatwood.explain(fatwood.compile(build("llama")).generate, **prompts("cpu"), **EXACTLY)
    assert "decode" in str(report)


@on_each_device
def test_another_thread_gets_tokens_while_the_loop_runs(device):
    model, given, taken = build("llama", device), queue.Queue(), queue.Queue()
    streamer = Recorder(lambda count: (given.put(count), taken.get(timeout=60)))
    arguments = prompts(device) | EXACTLY | {"streamer": streamer}
    thread = threading.Thread(target=fatwood.compile(model).generate, kwargs=arguments)
    thread.start()
    for count in range(1, 32):
        assert given.get(timeout=60) == count
        taken.put(None)
    thread.join()
    assert torch.equal(
        torch.cat(streamer.seen[1:-1]), model.generate(**prompts(device), **EXACTLY)[0, 6:].cpu()
    )
    assert_ran_in_the_loop(25)


@on_each_device
def test_ctrl_c_ends_the_loop_and_leaves_a_cache_that_can_be_used(device, request):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    model = build("llama", device, max_position_embeddings=10**6)
    generate, cache = fatwood.compile(model).generate, hf.DynamicCache(config=model.config)
    endless = prompts(device) | {"min_new_tokens": 10**6, "max_new_tokens": 10**6, "past_key_values": cache}
    streamer = Recorder(lambda count: count == 10 and threading.Timer(0.05, signal.raise_signal, [2]).start())
    with pytest.raises(KeyboardInterrupt):
        generate(**endless, streamer=streamer)
    lengths = {tensor.shape[2] for layer in cache.layers for tensor in (layer.keys, layer.values)}
    assert len(lengths) == 1
    assert abs(lengths.pop() - (len(streamer.seen) + 4)) <= 1
    assert not any("update" in vars(layer) for layer in cache.layers)
    assert_generates_as_eager(generate, model.generate, device, seeds=1, **prompts(device), **EXACTLY)


@on_each_device
def test_scores_that_are_not_numbers_raise_as_in_eager(device):
    model = build("gpt2", device)
    model.transformer.wpe.weight.data[20] = torch.nan
    with pytest.raises(RuntimeError, match="probability tensor contains"):
        fatwood.compile(model).generate(**prompts(device), **EXACTLY, do_sample=True)
    assert fatwood.stats().loop_runs >= 10


@on_each_device
def test_a_position_past_the_models_last_raises(device):
    generate = fatwood.compile(build("gpt2", device, n_positions=20)).generate
    with pytest.raises(IndexError):
        generate(**prompts(device), **EXACTLY)
    assert generate(**prompts(device), min_new_tokens=15, max_new_tokens=15).shape == (1, 21)


@on_each_device
def test_an_end_token_that_the_model_cannot_read_is_no_fault(device):
    model = build("llama", device, num_hidden_layers=1)
    model.model.embed_tokens.weight.data = model.model.embed_tokens.weight.data[:90]
    settings = {"do_sample": True, "temperature": 9.0, "top_k": 0, "eos_token_id": list(range(90, 96))}
    check(model, device, 1, 9, **settings, min_new_tokens=5, max_new_tokens=200)


@on_each_device
def test_a_model_with_adapters(device):
    adapters = peft.LoraConfig(
        r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
    )
    model = peft.get_peft_model(build("llama", device), adapters).eval()
    generate = fatwood.compile(model).generate
    assert_generates_as_eager(generate, model.generate, device, **prompts(device, 3), **EXACTLY)
    with model.disable_adapter():
        assert_generates_as_eager(generate, model.generate, device, **prompts(device, 3), **EXACTLY)
    assert_ran_in_the_loop(160)


def test_a_pipeline():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(96)}, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")
    model = build("llama")
    ours, theirs = (
        hf.pipeline("text-generation", model=given, tokenizer=tokenizer, device="cpu")
        for given in (fatwood.compile(model), model)
    )
    assert_generates_as_eager(ours, theirs, "cpu", text_inputs="w5 w6 w7", do_sample=True, **EXACTLY)
    assert_ran_in_the_loop(80)


def test_a_compiled_function_that_calls_generate_does_not_unroll_it():
    model = build("llama")

    def reply(input_ids, attention_mask):
        return model.generate(input_ids, attention_mask=attention_mask, **EXACTLY)

    assert_generates_as_eager(fatwood.compile(reply), reply, "cpu", **prompts("cpu"))
    assert fatwood.stats().loop_runs >= 80


class Halving(hf.TemperatureLogitsWarper):
    def __call__(self, input_ids, scores):
        return scores / 2


@on_each_device
@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"num_beams": 3}, "uses beam search"),
        ({"logits_processor": [Halving(1.0)]}, "uses the processor Halving"),
        ({"max_time": 1000.0}, "uses the stopping criterion MaxTimeCriteria"),
    ],
)
def test_anything_else_has_its_model_compiled_and_says_why(settings, reason, device):
    model = build("gpt2", device, n_layer=1)
    generate, arguments = fatwood.compile(model, strict=True).generate, prompts(device) | EXACTLY | settings
    assert_generates_as_eager(generate, model.generate, device, seeds=1, **arguments)
    stats = fatwood.stats()
    assert stats.runs >= 22
    assert stats.graphs <= 4
    assert stats.loop_runs == 0
    assert [reason in text for text in stats.uncompiled] == [True]
    assert reason in str(fatwood.explain(generate, **arguments))


@on_each_device
@pytest.mark.parametrize("rows", mostly_swept([1, 2], 1))
def test_beams_share_the_encoders_keys(rows, device, monkeypatch):
    model = build("t5", device)
    arguments = (
        prompts(device, rows) | WITH_CACHE | {"num_beams": 3, "min_new_tokens": 8, "max_new_tokens": 8}
    )
    generate = fatwood.compile(model, strict=True).generate
    assert_generates_as_eager(generate, model.generate, device, seeds=1, **arguments)
    assert fatwood.stats().runs >= 3
    reordered, reorder = set(), hf.DynamicLayer.reorder_cache
    monkeypatch.setattr(
        hf.DynamicLayer, "reorder_cache", lambda *args: reordered.add(args[0]) or reorder(*args)
    )
    *_, cache = generate(**arguments).values()
    assert reordered == set(cache.self_attention_cache.layers)
    assert all(layer.keys.is_contiguous() for layer in cache.cross_attention_cache.layers)


def test_beams_whose_keys_differ_are_reordered():
    model = build("t5")
    model.decoder.block[0].layer[1].EncDecAttention.v.register_forward_hook(
        lambda _module, _inputs, x: x + torch.arange(len(x))[:, None, None]
    )
    arguments = prompts("cpu") | WITH_CACHE | {"num_beams": 3, "max_new_tokens": 5}
    assert_generates_as_eager(fatwood.compile(model).generate, model.generate, "cpu", seeds=1, **arguments)


def test_a_step_that_cannot_be_repeated_is_replayed_and_says_why():
    model = build("llama")
    model.model.norm.register_forward_hook(lambda _module, _inputs, x: x + x[x > 0].mean())
    assert_generates_as_eager(
        fatwood.compile(model).generate, model.generate, "cpu", **prompts("cpu"), **EXACTLY
    )
    assert fatwood.stats().runs >= 80
    assert ["is repeated from Python" in text for text in fatwood.stats().uncompiled] == [True]


def test_the_loop_is_back_once_a_hook_that_cannot_be_recorded_is_removed():
    model, lines = build("llama", num_hidden_layers=1), io.StringIO()
    generate = fatwood.compile(model).generate
    with model.model.norm.register_forward_hook(lambda _module, _inputs, x: print(x.shape, file=lines)):
        generate(**prompts("cpu"), max_new_tokens=5)
    assert fatwood.stats().loop_runs == 0
    assert_generates_as_eager(generate, model.generate, "cpu", seeds=1, **prompts("cpu"), **EXACTLY)
    assert fatwood.stats().loop_runs >= 25


def test_a_model_that_crops_its_cache_gets_it_back():
    model = build("llama")

    def crop(_module, _args, kwargs):
        cache = kwargs.get("cache") or kwargs["past_key_values"]
        if cache.get_seq_length() == 12 and kwargs["position_ids"][0, -1] == 12:
            cache.crop(-3)

    model.model.register_forward_pre_hook(crop, with_kwargs=True)
    arguments = {"input_ids": prompts("cpu")["input_ids"]} | EXACTLY | WITH_CACHE
    assert_generates_as_eager(fatwood.compile(model).generate, model.generate, "cpu", seeds=1, **arguments)


def test_weights_are_read_anew_for_each_call():
    model = build("llama")
    generate = fatwood.compile(model, freeze=True).generate
    for _ in range(3):
        assert_generates_as_eager(generate, model.generate, "cpu", seeds=1, **prompts("cpu"), **EXACTLY)
        model.lm_head.weight.data = torch.randn_like(model.lm_head.weight)
    assert_ran_in_the_loop(80)


def test_transformers_is_left_as_it_was():
    before = dict(vars(hf.GenerationMixin)), dict(vars(hf.PreTrainedModel))
    model = build("llama")
    result = fatwood.compile(model).generate(**prompts("cpu"), **EXACTLY, **WITH_CACHE)
    assert (dict(vars(hf.GenerationMixin)), dict(vars(hf.PreTrainedModel))) == before
    assert_close(contents(copy.deepcopy(result)), contents(result))


@needs_gpu
def test_threads_generate_side_by_side():
    model, results = build("llama", "cuda"), {}
    generate = fatwood.compile(model).generate

    def serve(n):
        with torch.cuda.stream(torch.cuda.Stream()):
            results[n] = [generate(**prompts("cuda", 2, 5 + n), **EXACTLY).cpu() for _ in range(5)]

    torch.cuda.synchronize()
    threads = [threading.Thread(target=serve, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for n in range(4):
        assert_close(results[n], [model.generate(**prompts("cuda", 2, 5 + n), **EXACTLY).cpu()] * 5)
    assert fatwood.stats().loop_runs >= 200


@pytest.mark.parametrize("fault", ["position", "nan"])
def test_an_error_in_mid_reply_leaves_the_generator_where_eager_does(fault):
    config = hf.GPT2Config(vocab_size=50, n_positions=16, n_embd=8, n_layer=1, n_head=1, eos_token_id=None)
    model, states = hf.GPT2LMHeadModel(config).eval(), []
    if fault == "nan":
        model.transformer.wpe.weight.data[12] = torch.nan
    for generate in (model.generate, fatwood.compile(model.generate)):
        torch.manual_seed(1)
        with pytest.raises((IndexError, RuntimeError)):
            generate(torch.ones(1, 3, dtype=torch.int64), max_new_tokens=20, do_sample=True)
        states.append(torch.get_rng_state())
    assert torch.equal(*states)
    assert fatwood.stats().loop_runs
