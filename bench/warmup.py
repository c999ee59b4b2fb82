#!/usr/bin/env python3
"""The time that a chat takes beyond its settled speed, in a process that has just started.

A process loads the model, compiles it, and answers ten prompts of different lengths. It then answers them
twice more, and each prompt's quicker time is its settled one. Each engine starts twice: with empty caches,
and then with what the first start has left in them. The clock starts before the engine is imported.

Processor time is that of the process alone, without Inductor's workers and their C++ compiler.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

PROMPTS = [
    "How do I light a wood fire?",
    "Which burns longer, oak or pine, and why is that?",
    "Thanks!",
    "My stove smokes when I open its door, above all on mild days with no wind. What should I check first?",
    "What is kindling made of, usually?",
    "I have two cubic metres of birch that was felled last spring and split in June. It lies under a roof, "
    "open on three sides. Will it be dry enough this winter, and how can I tell without a meter?",
    "Is ash good for a garden?  Answer in one short sentence, please.",
    "Name three safety rules.",
    "Write a short poem about a cabin in the snow, with a fire in the hearth and a dog asleep beside it, "
    "and make every second line rhyme.",
    "How often should a chimney be swept if I burn wood on most evenings?",
]
REPLY_TOKENS = 16
CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FATWOOD_CACHE_DIR", "CUDA_CACHE_PATH")


def compiled(model: Any, engine: str) -> Any:
    import torch

    if engine == "inductor":
        model.forward = torch.compile(model.forward)
        return model
    import fatwood

    return fatwood.compile(model)


def measure(args: argparse.Namespace) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)
    prompts = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": text}],
            add_generation_prompt=True,
            return_tensors="pt",
            return_dict=True,
        ).to(args.device)
        for text in PROMPTS
    ]
    marks, replies = [(time.perf_counter(), time.process_time())], []
    model = compiled(model, args.engines)
    for prompt in prompts * 3:
        tokens = model.generate(
            **prompt, min_new_tokens=REPLY_TOKENS, max_new_tokens=REPLY_TOKENS, do_sample=False
        )
        replies.append(tokens[0, -REPLY_TOKENS:].tolist())
        marks.append((time.perf_counter(), time.process_time()))
    wall, processor = torch.tensor(marks, dtype=torch.float64).diff(dim=0).T.view(2, 3, len(prompts))
    beyond = [times[0] - times[1:].amin(0) for times in (wall, processor)]
    row = {
        "beyond_s": float(beyond[0].sum()),
        "beyond_processor_s": float(beyond[1].sum()),
        "settled_s": float(wall[1:].amin(0).sum()),
    }
    if args.engines == "fatwood":
        row["recordings"] = sys.modules["fatwood"].stats().recordings
    print(json.dumps({"row": row, "by_prompt": beyond[0].tolist(), "replies": replies}), flush=True)
    os._exit(0)  # Inductor's pool of compilers is slow to end.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--engines", default="fatwood,inductor", help="separated by commas")
    parser.add_argument("--starts", type=int, default=2)
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        measure(args)
    expected = None
    for engine in args.engines.split(","):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            env = os.environ | {variable: f"{folder}/{variable}" for variable in CACHES}
            for start in range(1, args.starts + 1):
                command = [sys.executable, *sys.argv, "--engines", engine, "--measure"]
                output = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout
                found = json.loads(output.splitlines()[-1])
                print(f"{engine:9} start {start}", *(f"{k}={v:.3g}" for k, v in found["row"].items()))
                print("    by prompt:", *(f"{seconds:.2f}" for seconds in found["by_prompt"]), flush=True)
                expected = expected or found["replies"][: len(PROMPTS)] * 3
                if found["replies"] != expected:
                    sys.exit("the replies differ")


if __name__ == "__main__":
    main()
