"""Attach a LoRA adapter to a language model, merge it, and generate through Fatwood.

`make frozen` freezes this.
"""

import argparse
import sys

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import fatwood


def with_adapter(model, folder):
    if folder:
        return PeftModel.from_pretrained(model, folder)
    torch.manual_seed(0)
    adapter = LoraConfig(r=4, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(model, adapter)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The quickest way to light a fire is")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--adapter", help="the folder of a saved adapter; the default is a small random one")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = (
        with_adapter(AutoModelForCausalLM.from_pretrained(args.model), args.adapter).merge_and_unload().eval()
    )

    def complete(prompt):
        inputs = tokenizer(prompt, return_tensors="pt")
        tokens = model.generate(
            **inputs, max_new_tokens=24, do_sample=False, pad_token_id=tokenizer.eos_token_id
        )
        return tokenizer.decode(tokens[0])

    text = fatwood.compile(complete)(args.prompt)
    runs = fatwood.stats().runs
    print(f"{text}\n\n{runs} steps ran as compiled plans.")
    if not runs or text != complete(args.prompt):
        sys.exit("Fatwood did not give eager's text from compiled plans.")


if __name__ == "__main__":
    main()
