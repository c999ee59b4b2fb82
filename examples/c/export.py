"""Exports a language model and its vocabulary for generate.c, and prints a prompt's tokens."""

import argparse
from pathlib import Path

import transformers

import fatwood

LONGEST_TOKEN = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--prompt", default="The best thing about a wood fire is")
    parser.add_argument("--length", type=int, default=1024, help="the most tokens, with the prompt's")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--sample", action="store_true")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    fatwood.export_generator(model, args.folder / "model.fw", max_length=args.length, do_sample=args.sample)

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    texts = (tokenizer.decode([token]).encode()[:LONGEST_TOKEN] for token in range(len(tokenizer)))
    (args.folder / "vocabulary").write_bytes(b"".join(text.ljust(LONGEST_TOKEN, b"\0") for text in texts))
    print(*tokenizer.encode(args.prompt))


if __name__ == "__main__":
    main()
