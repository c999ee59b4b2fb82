"""Stream a chat model's reply, in eager PyTorch and under `fatwood.compile`, and compare texts and speeds."""

import argparse
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import fatwood

QUESTION = "How do I light a wood fire? Explain it step by step."


class TimedStreamer(TextStreamer):
    """Prints the reply as it comes, and notes when each token came."""

    def __init__(self, tokenizer):
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times = []

    def put(self, value):
        if not self.next_tokens_are_prompt:
            self.times.append(time.perf_counter())
        super().put(value)


def reply(name, model, tokenizer, inputs, most_tokens):
    """Returns the tokens, and a line of figures."""
    print(f"\n{name}, warming up...", end=" ", flush=True)
    start = time.perf_counter()
    for _ in range(2):  # Fatwood records a call, and compiles it when it comes again.
        model.generate(**inputs, max_new_tokens=most_tokens, do_sample=False)
    print(f"{time.perf_counter() - start:.1f} s for two replies\n")

    streamer, start = TimedStreamer(tokenizer), time.perf_counter()
    tokens = model.generate(**inputs, max_new_tokens=most_tokens, do_sample=False, streamer=streamer)
    first, *later = streamer.times
    speed = len(later) / (later[-1] - first) if later else float("nan")
    return tokens, f"{name:8} {speed:7.1f} tokens a second, and {1e3 * (first - start):.0f} ms to the first"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default=QUESTION)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=100, help="the most to generate")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype).to(args.device)
    chat = [{"role": "user", "content": args.question}]
    inputs = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    ).to(args.device)

    print(args.question)
    expected, of_eager = reply("Eager", model, tokenizer, inputs, args.tokens)
    tokens, of_fatwood = reply("Fatwood", fatwood.compile(model), tokenizer, inputs, args.tokens)
    print(f"\n{of_eager}\n{of_fatwood}")
    if torch.equal(tokens, expected):
        print(f"The same text. {fatwood.stats().loop_runs} steps ran in Fatwood's loop.")
    elif args.dtype == "float32":
        sys.exit("The texts differ.")
    else:
        print(f"The texts differ, as rounding in {args.dtype} can make them.")


if __name__ == "__main__":
    main()
