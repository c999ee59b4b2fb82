"""Exports one decoding step of GPT-2, with its cache as state, and its vocabulary for generate.c."""

import argparse
from pathlib import Path

import torch
import transformers

import fatwood

LONGEST_TOKEN = 256


class Cache(transformers.Cache):
    """Writes each layer's keys and values into buffers, at one position."""

    def __init__(self, step: "Step", position: torch.Tensor) -> None:
        super().__init__(layers=[])
        self.step, self.position = step, position

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer: int, *_: object, **__: object
    ) -> tuple[torch.Tensor, ...]:
        held = (self.step.get_buffer(f"{name}{layer}") for name in ("keys", "values"))
        return tuple(
            buffer.index_copy_(2, self.position, new)
            for buffer, new in zip(held, (keys, values), strict=True)
        )


class Step(torch.nn.Module):
    """Takes a token and its position, and gives the likeliest next token."""

    def __init__(self, model: transformers.GPT2LMHeadModel, length: int) -> None:
        super().__init__()
        self.model, self.length = model.eval(), length
        config = model.config
        shape = (1, config.n_head, length, config.n_embd // config.n_head)
        for name in (f"{kind}{layer}" for kind in ("keys", "values") for layer in range(config.n_layer)):
            self.register_buffer(name, torch.zeros(shape, dtype=model.dtype))

    def forward(self, token: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        seen = (torch.arange(self.length) <= position).view(1, 1, 1, -1)
        logits = self.model(
            token[None],
            position_ids=position[None],
            attention_mask=seen,
            past_key_values=Cache(self, position),
        ).logits
        return logits[0].argmax(-1)


def export(model: transformers.GPT2LMHeadModel, path: Path, length: int) -> None:
    fatwood.export(Step(model, length), (torch.tensor([0]), torch.tensor([0])), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--prompt", default="The best thing about a wood fire is")
    parser.add_argument("--length", type=int, default=80, help="the most tokens, with the prompt's")
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    model = transformers.GPT2LMHeadModel.from_pretrained(args.model).to(getattr(torch, args.dtype))
    export(model, args.folder / "gpt2.fw", args.length)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    texts = (
        tokenizer.decode([token]).encode().ljust(LONGEST_TOKEN, b"\0") for token in range(len(tokenizer))
    )
    (args.folder / "vocabulary").write_bytes(b"".join(texts))
    print(*tokenizer.encode(args.prompt))


if __name__ == "__main__":
    main()
