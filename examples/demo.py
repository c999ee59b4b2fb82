"""Generate text with GPT-2, in eager PyTorch and under `fatwood.compile`, and compare texts and times."""

import argparse
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fatwood

MODEL = "openai-community/gpt2"


@fatwood.compile
def complete(prompt, new_tokens, device):
    """Ordinary Python, which runs as Python. The model that it calls is compiled."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(device)
    inputs = tokenizer(prompt, return_tensors="pt").to(device)
    for attempt in ("first", "second"):
        start = time.perf_counter()
        tokens = model.generate(
            **inputs, max_new_tokens=new_tokens, do_sample=False, pad_token_id=tokenizer.eos_token_id
        )
        text = tokenizer.decode(tokens[0])
        print(f"  the {attempt} run took {time.perf_counter() - start:.2f} s")
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The quickest way to light a fire is")
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    print("Eager:")
    expected = complete.__wrapped__(args.prompt, args.tokens, args.device)
    print("Fatwood:")
    text = complete(args.prompt, args.tokens, args.device)
    print(f"\n{text}\n")
    if text != expected:
        sys.exit("The texts differ.")
    stats = fatwood.stats()
    print(f"The same text. {stats.runs} steps ran as plans, of {stats.graphs} compiled graphs.")


if __name__ == "__main__":
    main()
