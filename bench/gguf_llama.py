"""A Llama of transformers as a GGUF file, and back with its weights still in their blocks."""

import copy
import json
from pathlib import Path
from typing import Any

import gguf
import torch
from diffusers.quantizers.gguf.utils import dequantize_functions


def _with_rows_regrouped(name: str, weight: torch.Tensor, shape: tuple[int, int]) -> torch.Tensor:
    """In queries and keys, llama.cpp rotates neighbours, and transformers the halves of a head."""
    if "q_proj" not in name and "k_proj" not in name:
        return weight
    return weight.unflatten(0, (-1, *shape)).transpose(1, 2).flatten(0, 2)


def _name_in_file(model: Any, name: str) -> Any:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    return names.get_name(name, try_suffixes=[".weight"])


def _add_tokenizer(writer: Any, tokenizer: Any) -> None:
    """It must be SmolLM's kind."""
    found = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(found["vocab"], key=found["vocab"].get))
    writer.add_token_merges([" ".join(pair) for pair in found["merges"]])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)


def write(model: Any, tokenizer: Any, path: Path) -> None:
    """The model is in bfloat16."""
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
    _add_tokenizer(writer, tokenizer)
    for name, parameter in model.named_parameters():
        weight = _with_rows_regrouped(name, parameter, (2, config.head_dim // 2))
        if weight.dim() == 1:
            writer.add_tensor(_name_in_file(model, name), weight.float().numpy())
        else:
            bits = weight.view(torch.uint8).numpy()
            writer.add_tensor(_name_in_file(model, name), bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Packed(torch.nn.Module):
    """Its weight is rows of blocks, and has llama.cpp's values: decoding rounds nothing to float16."""

    def __init__(self, weight: torch.Tensor, kind: Any) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(weight, requires_grad=False)
        self.decode, self.sizes = dequantize_functions[kind], gguf.GGML_QUANT_SIZES[kind]

    def decoded(self, rows: torch.Tensor) -> torch.Tensor:
        values: torch.Tensor = self.decode(rows.view(-1, self.sizes[1]), *self.sizes, torch.float32)
        return values.view(*rows.shape[:-1], -1)


class PackedLinear(Packed):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(x, self.decoded(self.weight))


class PackedEmbedding(Packed):
    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.decoded(self.weight[ids])


def read(model: Any, path: Path) -> Any:
    """A copy of the model in float32, whose matrices are the quantized ones of the file."""
    model = copy.deepcopy(model)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Linear | torch.nn.Embedding):
            tensor = tensors.get(_name_in_file(model, f"{name}.weight"), tensors["token_embd.weight"])
            weight = _with_rows_regrouped(name, torch.tensor(tensor.data), (model.config.head_dim // 2, 2))
            packed = PackedLinear if isinstance(layer, torch.nn.Linear) else PackedEmbedding
            model.set_submodule(name, packed(weight, tensor.tensor_type))
    return model.float()
