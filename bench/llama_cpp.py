"""SmolLM2's prefill and decoding on the CPU against llama.cpp, in turns, with the same files and threads.

Fatwood's times are those of `generate`, so they include choosing each token, and llama.cpp's do not. The
floor is the time that `limits.c` takes to read as many bytes as the file's weights have. An error is that of
a text's logits, relative in norm, against eager with the same weights expanded to float32. The error
of quantizing is that of those logits against the original model's.

llama.cpp's programs must be on the PATH. Take Debian's, or build them: conda-forge's use no AVX.
"""

import argparse
import copy
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import torch
import transformers as hf

import fatwood
import gguf_llama

PREFILL, PROMPT, REPLY = 256, 32, 128
HALVES = {"BF16": torch.bfloat16, "F16": torch.float16}
TEXT = (Path(__file__).parents[1] / "LICENSE").read_text()[:1024]


class Rates(NamedTuple):
    """In tokens a second: of a prompt of PREFILL tokens, and of REPLY tokens after PROMPT."""

    prefill: float
    decoding: float


def run_tool(name: str, *arguments: object) -> bytes:
    return subprocess.run([name, *map(str, arguments)], check=True, capture_output=True).stdout


def rates_of_llama_cpp(path: Path) -> Rates:
    def rate(lengths: str) -> float:
        options = f"{lengths} -t {torch.get_num_threads()} -r 1 -ngl 0 -o json".split()
        return json.loads(run_tool("llama-bench", "-m", path, *options))[0]["avg_ts"]

    return Rates(rate(f"-p {PREFILL} -n 0"), rate(f"-p 0 -d {PROMPT} -n {REPLY}"))


def logits_of_llama_cpp(path: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """With the tokens of TEXT before them."""
    results = path.with_suffix(".results")
    run_tool("llama-results", "-m", path, "-p", TEXT, "-o", results, "-ngl", 0)
    found = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(results).tensors}
    return found["tokens"].long()[None], found["logits"].view(1, len(found["tokens"]), -1)


def rates_of_fatwood(compiled: Any) -> Rates:
    """For decoding, the prompt and the first token are timed alone, and taken off."""

    def seconds(prompt: int, tokens: int) -> float:
        ids = torch.arange(1, prompt + 1)[None]
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        start = time.perf_counter()
        compiled.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths
        )
        return time.perf_counter() - start

    first = min(seconds(PROMPT, 1), seconds(PROMPT, 1))
    return Rates(PREFILL / seconds(PREFILL, 1), REPLY / (seconds(PROMPT, 1 + REPLY) - first))


def rates_of_memory(program: str, path: Path) -> Rates:
    bandwidth = float(subprocess.run([program], check=True, capture_output=True).stdout.split()[1])
    return Rates(torch.nan, bandwidth * 1e9 / sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors))


def race(engines: dict[str, Callable[[], Rates]], rounds: int) -> None:
    rates: dict[str, list[Rates]] = {name: [] for name in engines}
    for _ in range(rounds):
        for name, engine in engines.items():
            time.sleep(0.3)  # Until the last engine's threads have stopped spinning.
            rates[name].append(engine())
    print(f"  Tokens a second on {torch.get_num_threads()} threads, over {rounds} rounds: prefill, decoding")
    for name, found in rates.items():
        figures = (
            f"{statistics.median(x):7.1f} ({min(x):.1f} to {max(x):.1f})" for x in zip(*found, strict=True)
        )
        print(f"  {name:16}", *figures, flush=True)


def print_error(name: str, logits: torch.Tensor, exact: torch.Tensor) -> None:
    error = (logits.double() - exact).norm() / exact.double().norm()
    agreed = (logits.argmax(-1) == exact.argmax(-1)).sum()
    print(
        f"  {name:16} error {error:.2e}, and the same likeliest token in {agreed} of {exact.shape[1]} places"
    )


def compare(model: Any, path: Path, args: argparse.Namespace) -> None:
    is_packed = path.stem not in HALVES
    engines: dict[str, Callable[[], Rates]] = {"llama.cpp": partial(rates_of_llama_cpp, path)}
    ids, logits = logits_of_llama_cpp(path)
    exact = copy.deepcopy(model).float()(ids, use_cache=False).logits
    if is_packed:
        model, original = gguf_llama.read(model, path), exact
        exact = model(ids, use_cache=False).logits
        print_error("quantizing", exact, original)
    else:
        print_error("eager", model(ids, use_cache=False).logits, exact)
    print_error("llama.cpp", logits, exact)
    for precision in (None, "int8")[: 1 + is_packed]:
        name, compiled = f"fatwood {precision or 'default'}", fatwood.compile(model, precision=precision)
        compiled(ids, use_cache=False)
        runs = fatwood.stats().runs
        print_error(name, compiled(ids, use_cache=False).logits, exact)
        assert fatwood.stats().runs > runs, "that call was not a compiled one"
        engines[name] = partial(rates_of_fatwood, compiled)
        for _ in range(2):
            engines[name]()
    if args.limits:
        engines["floor"] = partial(rates_of_memory, args.limits, path)
    recordings = fatwood.stats().recordings
    race(engines, args.rounds)
    assert fatwood.stats().recordings == recordings, "a timed call was recorded anew"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=["Q8_0", "Q4_0", "Q4_K_M", "BF16"])
    parser.add_argument("--limits", help="the path of limits.c, compiled")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one of SmolLM2's sizes"
    )
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    load = partial(hf.LlamaForCausalLM.from_pretrained, args.model)
    tokenizer = hf.AutoTokenizer.from_pretrained(args.model)
    with tempfile.TemporaryDirectory() as folder:
        gguf_llama.write(load(dtype=torch.bfloat16), tokenizer, source := Path(folder, "BF16.gguf"))
        for kind in args.types:
            print(kind)
            if (path := source.with_stem(kind)) != source:
                run_tool("llama-quantize", source, path, kind)
            compare(load(dtype=HALVES.get(kind, torch.bfloat16)), path, args)


if __name__ == "__main__":
    main()
