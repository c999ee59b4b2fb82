"""Writes the fuzzers' first inputs: tiny exported models that use every kind of node, and .npy files."""

import struct
import sys
from pathlib import Path

import bitsandbytes
import numpy
import torch
from torch import nn
from torch.nn import functional

import fatwood
from fatwood._export.write import options_for
from fatwood._generation import exported, filters

HEADER_BYTES = 72


class Tiny(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.linear, self.table = nn.Linear(8, 8), nn.Embedding(5, 8)
        self.conv, self.depthwise = nn.Conv1d(8, 4, 3, padding=1), nn.Conv2d(8, 8, 2, stride=2, groups=8)
        self.packed = bitsandbytes.nn.Linear4bit(32, 4, compute_dtype=torch.float32, quant_type="nf4").to(
            "cpu"
        )
        self.register_buffer("cache", torch.ones(9, 8))

    def forward(self, x, ids):
        return self.function(self, x, ids)


FUNCTIONS = [
    lambda m, x, ids: m.linear(x).relu() + m.table(ids),
    lambda m, x, ids: functional.layer_norm(x, [8]).softmax(0).argmax(1),
    lambda m, x, ids: (
        m.conv(x.T[None]),
        m.depthwise(x.T.expand(2, 8, -1).transpose(0, 1)[None].repeat(1, 1, 1, 2)),
    ),
    lambda m, x, ids: functional.scaled_dot_product_attention(
        *[x.view(1, -1, 2, 4).transpose(1, 2)] * 3, is_causal=True
    ),
    lambda m, x, ids: (x @ x.T / 2 + x[:, :1]).softmax(-1) @ x,
    lambda m, x, ids: m.cache.index_add_(0, ids, x).sum(0),
    lambda m, x, ids: torch.cat([x, x.flip(0)[1:], functional.pad(x, (0, 0, 1, 2))]).cumsum(0),
    lambda m, x, ids: (x.sort(1)[0].half(), ids // 3, x.mul_(2) + torch.rand(8)),
    lambda m, x, ids: m.packed(x.repeat(1, 4)),
    lambda m, x, ids: functional.max_pool1d(x[None], 2).transpose(1, 2).reshape(-1)[::3] > x[ids, ids].sum(),
]


def write_generator(path):
    table = nn.Embedding(8, 8)

    def predict(tokens, count, cache):
        cache[0].append(table(tokens[:, -count:])[None])
        return cache[0].view().sum(2)[0]

    top_k = [lambda _, scores: filters.keep_top_k(scores, 3, -1e9)]
    step = exported.Step(table, predict, [torch.zeros(1, 1, 16, 8)], top_k, None, samples=False)
    exported.write_step(step, path, 16, 8, torch.device("cpu"), options_for(None))


def add_texts(path, name):
    file, folder = path.read_bytes(), path.parents[1]
    graph_bytes, _, interface_bytes = struct.unpack_from("<3Q", file, 16)
    graph, rest = file[HEADER_BYTES:][:graph_bytes], file[HEADER_BYTES + graph_bytes :]
    (folder / "graph" / name).write_bytes(graph)
    (folder / "model" / name).write_bytes(graph + b"\f" + rest[:interface_bytes])


def main(folder):
    for name in ("model", "graph", "npy"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    path = folder / "model/whole"
    write_generator(path)
    add_texts(path, "generator")
    for n, function in enumerate(FUNCTIONS):
        for rows in (torch.export.Dim.STATIC, torch.export.Dim.AUTO):
            inputs = torch.randn(6, 8), torch.arange(6) % 5
            fatwood.export(Tiny(function), inputs, path, dynamic_shapes=[{0: rows}] * 2)
            add_texts(path, f"{n}-{rows is torch.export.Dim.AUTO}")
    for version, dtype in enumerate(["<f4", ">i8", "?"], 1):
        with (folder / f"npy/{version}").open("wb") as file:
            numpy.lib.format.write_array(file, numpy.ones((2, 3), dtype, order="F"), (version, 0))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
