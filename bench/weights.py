"""Valid random weights in GGUF's formats, made on any device without a file."""

from __future__ import annotations

from typing import Any

import torch

# For each format, the places of the float16 in a block, and roughly how large the other factors of an element
# make it.
FACTORS = {
    "Q4_0": ([0], 5),
    "Q4_1": ([0, 2], 9),
    "Q5_0": ([0], 9),
    "Q5_1": ([0, 2], 18),
    "Q8_0": ([0], 74),
    "Q2_K": ([80, 82], 12),
    "Q3_K": ([108], 43),
    "Q4_K": ([0, 2], 300),
    "Q5_K": ([0, 2], 640),
    "Q6_K": ([208], 1370),
    "IQ4_NL": ([0], 68),
}


def gguf_weight(name: str, rows: int, columns: int, device: Any) -> Any:
    """Its scales have either sign, and its elements are about as large as those of a new `Linear`."""
    import gguf
    from diffusers.quantizers.gguf.utils import GGUFParameter

    kind = gguf.GGMLQuantizationType[name]
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = torch.randint(256, (rows * columns // elements, size), dtype=torch.uint8, device=device)
    places, spread = FACTORS[name]
    for place in places:
        scales = torch.randn(len(blocks), 1, device=device) / (spread * (3 * columns) ** 0.5)
        blocks[:, place : place + 2] = scales.half().view(torch.uint8)
    return GGUFParameter(blocks.view(rows, -1), quant_type=kind)


def with_gguf_weights(model: Any, name: str, dtype: torch.dtype, device: Any) -> Any:
    """Replaces each `Linear` whose rows are whole blocks, as loading a file does. It may be on "meta"."""
    import gguf
    from diffusers.quantizers.gguf.utils import GGUFLinear

    elements, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    for parent in list(model.modules()):
        for key, dense in list(parent.named_children()):
            if type(dense) is torch.nn.Linear and dense.in_features % elements == 0:
                rows, columns = dense.weight.shape
                layer = GGUFLinear(columns, rows, dense.bias is not None, dtype, device="meta")
                layer.weight = gguf_weight(name, rows, columns, device)
                if dense.bias is not None:
                    layer.bias = torch.nn.Parameter(
                        torch.randn(rows, dtype=dtype, device=device) / columns**0.5
                    )
                setattr(parent, key, layer.requires_grad_(False))
            elif any(weight.is_meta for weight in dense.parameters(recurse=False)):
                dense.to_empty(device=device, recurse=False).reset_parameters()
    return model
