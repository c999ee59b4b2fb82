"""Fine-tunes a 4-bit model with LoRA under transformers' Trainer: in eager, and through both front ends."""

import argparse
import sys
import tempfile
import textwrap

import peft
import torch
import transformers

import fatwood

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LENGTH = 48


def load(name: str) -> transformers.PreTrainedModel:
    bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, quantization_config=bits, dtype=torch.float32, device_map=DEVICE
    )


def train(
    name: str, front_end: str, rows: list[dict[str, torch.Tensor]], steps: int, folder: str
) -> list[float]:
    """Gives the loss of each step, and saves the adapter."""
    transformers.set_seed(0)
    model = peft.get_peft_model(
        load(name), peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    )
    for module in model.modules():  # `torch.compile` draws other masks than eager.
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    settings = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=2,
        learning_rate=2e-4,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    if front_end == "backend":
        # Trainer refuses a wrapped 4-bit model.
        model.forward = torch.compile(model.forward, backend="fatwood")
    elif front_end == "fatwood.compile":
        model = fatwood.compile(model)
    trainer = transformers.Trainer(model, settings, train_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    trainer.model.save_pretrained(folder)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args()
    text = " ".join(
        filter(
            None,
            (getattr(item, "__doc__", None) for item in [*vars(textwrap).values(), *vars(argparse).values()]),
        )
    )
    ids = transformers.AutoTokenizer.from_pretrained(args.model)(
        " ".join(text.split()), return_tensors="pt", verbose=False
    ).input_ids[0]
    rows = [{"input_ids": row, "labels": row} for row in ids.split(LENGTH)[:-1]]
    losses, is_right = {}, True
    for front_end in ("eager", "backend", "fatwood.compile"):
        fatwood.reset()
        with tempfile.TemporaryDirectory() as folder:
            losses[front_end] = torch.tensor(train(args.model, front_end, rows, args.steps, folder))
            with torch.no_grad():
                reloaded = peft.PeftModel.from_pretrained(load(args.model), folder).train()
                first = ids[None, :LENGTH].to(DEVICE)
                after = float(reloaded(input_ids=first, labels=first).loss)
        gap, stats = float((losses[front_end] / losses["eager"] - 1).abs().max()), fatwood.stats()
        print(
            f"{front_end}: loss {losses[front_end][0]:.3f} to {losses[front_end][-1]:.3f},"
            f" at most {gap:.3%} from eager's; {stats.runs} runs with {stats.quantized_products} 4-bit"
            f" products; the saved adapter scores {after:.3f}"
        )
        is_right &= gap < 0.01 and (stats.runs > 0 or front_end == "eager")
    return not is_right


if __name__ == "__main__":
    sys.exit(main())
