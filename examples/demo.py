"""Generate text with GPT-2, in eager PyTorch and compiled by Fatwood, and compare tokens and times."""

import argparse
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import fatwood

MODEL = "openai-community/gpt2"
TIMED_RUNS = 3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The quickest way to light a fire is")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(args.device).eval()
    prompt = tokenizer(args.prompt, return_tensors="pt").to(args.device)
    cache = StaticCache(config=model.config, max_cache_len=prompt.input_ids.shape[1] + args.tokens)

    def generate():
        start = time.perf_counter()
        cache.reset()
        tokens = model.generate(
            **prompt,
            max_new_tokens=args.tokens,
            do_sample=False,
            pad_token_id=tokenizer.eos_token_id,
            past_key_values=cache,
            disable_compile=True,  # Or transformers would call Inductor on a GPU.
        )[0].tolist()
        return time.perf_counter() - start, tokens

    def report(engine):
        first_seconds, _ = generate()
        seconds, tokens = min(generate() for _ in range(TIMED_RUNS))
        print(f"\n{engine}: {seconds:.2f} s (the first run took {first_seconds:.1f} s)")
        print(tokenizer.decode(tokens).strip())
        return seconds, tokens

    eager_seconds, eager_tokens = report("eager")
    model.forward = torch.compile(model.forward, backend="fatwood")
    seconds, tokens = report("Fatwood")

    if tokens != eager_tokens:
        sys.exit("\nThe tokens differ.")
    stats = fatwood.stats()
    print(f"\nThe same tokens, {eager_seconds / seconds:.2f} times as fast.")
    print(f"Fatwood compiled {stats.graphs} graphs in {stats.compile_seconds:.2f} s.")


if __name__ == "__main__":
    main()
