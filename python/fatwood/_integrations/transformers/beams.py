"""Spares beam search the copying of an encoder's keys and values.

After each token, transformers picks the rows of every cache by the beams that go on. Those of cross-attention
are mostly the same for all the beams of one input, and then that copy, often the largest, changes nothing.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers import cache_utils

from fatwood._integrations.transformers import caches


@contextlib.contextmanager
def sharing_the_encoder(kwargs: dict[str, Any]) -> Iterator[None]:
    """It takes the keywords that `generate` hands to its loop."""
    beams = getattr(kwargs.get("generation_config"), "num_beams", None) or 1
    cross: Any = getattr(caches.among(kwargs), "cross_attention_cache", None)
    if beams == 1 or type(cross) is not cache_utils.DynamicCache or "reorder_cache" in vars(cross):
        yield
        return
    shared: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # By layer: keys and values found to be alike.

    def reorder(beam_idx: torch.Tensor) -> None:
        inputs = torch.arange(len(beam_idx), device=beam_idx.device) // beams
        stays_with_its_input = torch.equal(beam_idx // beams, inputs.to(beam_idx.dtype))
        for number, layer in enumerate(cross.layers):
            if stays_with_its_input and not is_shared(number, layer) and _has_alike_beams(layer, beams):
                if len(beam_idx) == beams:  # Attention then reads one copy.
                    layer.keys, layer.values = (x[:1].expand_as(x) for x in (layer.keys, layer.values))
                shared[number] = layer.keys, layer.values
            if not (stays_with_its_input and is_shared(number, layer)):
                layer.reorder_cache(beam_idx)

    def is_shared(number: int, layer: Any) -> bool:
        return number in shared and layer.keys is shared[number][0] and layer.values is shared[number][1]

    cross.reorder_cache = reorder
    try:
        yield
    finally:
        del cross.reorder_cache
        for number, layer in enumerate(cross.layers):
            if is_shared(number, layer):
                layer.keys, layer.values = layer.keys.contiguous(), layer.values.contiguous()


def _has_alike_beams(layer: Any, beams: int) -> bool:
    if type(layer) is not cache_utils.DynamicLayer or not layer.get_seq_length():
        return False
    by_input = (x.unflatten(0, (-1, beams)) for x in (layer.keys, layer.values))
    return all(torch.equal(x[:, :1].expand_as(x), x) for x in by_input)
