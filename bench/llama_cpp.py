"""Decoding on the CPU, against llama.cpp's `llama-bench`, in turns and on the same weights and threads.

llama.cpp is timed in both of its 16-bit types. Fatwood's time includes choosing each token, and llama.cpp's
does not. The floor is the time that `limits.c` takes to read as many bytes as the weights have.

The builds of llama.cpp on conda-forge use no AVX. For its real speed, give one built for the machine.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers as hf

import fatwood
import jobs

PROMPT, REPLY = 32, 128
FORMATS = {"bfloat16": gguf.GGMLQuantizationType.BF16, "float16": gguf.GGMLQuantizationType.F16}


def write_gguf(model: Any, dtype: str, path: Path) -> None:
    """A Llama with no tokenizer, which `llama-bench` does not need."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        place = names.get_name(name, try_suffixes=[".weight"])
        if weight.dim() == 1:
            writer.add_tensor(place, weight.float().numpy())
        else:
            bits = weight.to(getattr(torch, dtype)).view(torch.uint8).numpy()
            writer.add_tensor(place, bits, raw_dtype=FORMATS[dtype])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rate_of_llama_cpp(program: str, path: Path) -> float:
    options = f"-p 0 -d {PROMPT} -n {REPLY} -t {torch.get_num_threads()} -r 1 -ngl 0 -o json".split()
    done = subprocess.run([program, "-m", path, *options], check=True, capture_output=True)
    return json.loads(done.stdout)[0]["avg_ts"]


def rate_of_fatwood(compiled: Any) -> float:
    """The prompt and the first token are timed alone, and taken off."""
    ids = torch.arange(1, PROMPT + 1)[None]

    def seconds(tokens: int) -> float:
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        start = time.perf_counter()
        compiled.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths
        )
        return time.perf_counter() - start

    return REPLY / (seconds(1 + REPLY) - min(seconds(1), seconds(1)))


def rate_of_memory(program: str, model: Any) -> float:
    bandwidth = float(subprocess.run([program], check=True, capture_output=True).stdout.split()[1])
    return bandwidth * 1e9 / sum(weight.nbytes for weight in model.parameters())


def race(engines: dict[str, Callable[[], float]], rounds: int) -> None:
    rates: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(rounds):
        for name, engine in engines.items():
            time.sleep(0.3)  # Until the last engine's threads have stopped spinning.
            rates[name].append(engine())
    print(f"Tokens a second on {torch.get_num_threads()} threads, over {rounds} rounds")
    for name, found in rates.items():
        print(f"{name:20} median {statistics.median(found):6.1f}, from {min(found):.1f} to {max(found):.1f}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-bench", default="llama-bench", help="the path of that program")
    parser.add_argument("--limits", help="the path of limits.c, compiled")
    parser.add_argument("--model", help="a pretrained Llama, in place of the model of the workload `chat`")
    parser.add_argument("--dtype", default="bfloat16", choices=FORMATS, help="Fatwood's type")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    load = partial(hf.LlamaForCausalLM.from_pretrained, dtype=getattr(torch, args.dtype))
    model = load(args.model) if args.model else jobs._llama("cpu", getattr(torch, args.dtype)).eval()
    engines: dict[str, Callable[[], float]] = {}
    engines[f"fatwood {args.dtype}"] = partial(rate_of_fatwood, compiled := fatwood.compile(model))
    for _ in range(2):
        rate_of_fatwood(compiled)
    with tempfile.TemporaryDirectory() as folder:
        for dtype in FORMATS:
            write_gguf(model, dtype, path := Path(folder, f"{dtype}.gguf"))
            engines[f"llama.cpp {dtype}"] = partial(rate_of_llama_cpp, args.llama_bench, path)
        if args.limits:
            engines["floor"] = partial(rate_of_memory, args.limits, model)
        race(engines, args.rounds)


if __name__ == "__main__":
    main()
