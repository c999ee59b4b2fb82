"""Trains GraphSAGE on sampled subgraphs, in eager and through both front ends.

As with DGL's GraphBolt, a batch is a list of objects that hold CSC arrays, one for each layer. A custom
operator expands their pointers, and every layer of every batch has other numbers of sources, destinations and
edges.
"""

import argparse
import copy
import sys
from dataclasses import dataclass

import torch

import fatwood

if not hasattr(torch.jit, "script"):  # PyG 2.8 calls it on import, and torch 2.16 no longer has it.
    torch.jit.script = lambda definition: definition
from torch_geometric.nn import SAGEConv

NODES, FEATURES, CLASSES = 20_000, 32, 7


@torch.library.custom_op("example::expand_pointers", mutates_args=())
def expand_pointers(pointers: torch.Tensor, edge_count: int) -> torch.Tensor:
    """The destination of each edge."""
    return torch.repeat_interleave(pointers.diff(), output_size=edge_count)


@expand_pointers.register_fake
def _(pointers: torch.Tensor, edge_count: int) -> torch.Tensor:
    return pointers.new_empty(edge_count)


@dataclass
class Subgraph:
    """Its destinations are its first sources."""

    pointers: torch.Tensor
    sources: torch.Tensor


class Sage(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList([SAGEConv(FEATURES, 64), SAGEConv(64, 64), SAGEConv(64, CLASSES)])

    def forward(self, subgraphs: list[Subgraph], x: torch.Tensor) -> torch.Tensor:
        for layer, subgraph in zip(self.layers, subgraphs, strict=True):
            count = subgraph.pointers.size(0) - 1
            edges = torch.stack(
                [subgraph.sources, expand_pointers(subgraph.pointers, subgraph.sources.size(0))]
            )
            x = layer((x, x[:count]), edges, size=(x.size(0), count))
            x = x if layer is self.layers[-1] else x.relu()
        return x


def sample(seeds: torch.Tensor, device: str) -> tuple[list[Subgraph], torch.Tensor]:
    """Up to five neighbours of each node, three deep, in a graph where node n has those within 400 of it."""
    subgraphs, nodes = [], seeds
    for _ in range(3):
        degrees = torch.randint(0, 6, (len(nodes),))
        neighbours = (
            nodes.repeat_interleave(degrees) + torch.randint(-400, 400, (int(degrees.sum()),))
        ) % NODES
        new = neighbours.unique()
        nodes = torch.cat([nodes, new[~torch.isin(new, nodes)]])
        places = torch.zeros(NODES, dtype=torch.int64).index_put((nodes,), torch.arange(len(nodes)))
        pointers = torch.nn.functional.pad(degrees.cumsum(0), (1, 0))
        subgraphs.insert(0, Subgraph(pointers.to(device), places[neighbours].to(device)))
    return subgraphs, nodes


def train(model: torch.nn.Module, device: str) -> tuple[torch.Tensor, list[int]]:
    """The loss of each batch, and how many graphs had been compiled by its end."""
    torch.manual_seed(1)
    labels = torch.arange(NODES) * CLASSES // NODES
    features = torch.randn(NODES, FEATURES) + torch.randn(CLASSES, FEATURES)[labels] / 2
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses, graphs = [], []
    for step in range(20):
        seeds = torch.randperm(NODES)[: 200 + 7 * step]
        subgraphs, nodes = sample(seeds, device)
        loss = torch.nn.functional.cross_entropy(
            model(subgraphs, features[nodes].to(device)), labels[seeds].to(device)
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        graphs.append(fatwood.stats().graphs)
    return torch.tensor(losses), graphs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    model, is_right = Sage().to(device), True
    expected, _ = train(copy.deepcopy(model), device)
    for name, compile in (
        ("backend", lambda m: torch.compile(m, backend="fatwood")),
        ("fatwood.compile", fatwood.compile),
    ):
        fatwood.reset()
        losses, graphs = train(compile(copy.deepcopy(model)), device)
        gap = float((losses / expected - 1).abs().max())
        print(
            f"{name}: loss {losses[0]:.3f} to {losses[-1]:.3f}, at most {gap:.1e} from eager's;"
            f" {graphs[2]} graphs by the third batch, {graphs[-1]} by the last, {fatwood.stats().runs} runs"
        )
        is_right &= gap < 1e-3 and 0 < graphs[2] == graphs[-1]
    return not is_right


if __name__ == "__main__":
    sys.exit(main())
