"""Gather, scale and scatter, in PyG's layers and in plain PyTorch."""

import pytest
import torch

import fatwood
from support import on_each_device, on_each_front_end, relative_error, replay
from workloads import import_geometric


def graph(device, nodes, edges, *, hub=False):
    index = torch.randint(0, nodes, (2, edges), device=device)
    if hub:
        index[1, torch.rand(edges, device=device) < 0.6] = nodes // 2
    return index


def weighted_sum(x, edges, weights):
    return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]] * weights[:, None])


def reduced(how):
    def aggregate(x, edges, _weights):
        index = edges[1, :, None].expand(-1, x.shape[1])
        return torch.zeros_like(x).scatter_reduce(0, index, x[edges[0]], how, include_self=False)

    return aggregate


def edge_softmax(x, edges, weights):
    peaks = torch.full_like(x[:, 0], -torch.inf).scatter_reduce(0, edges[1], weights.detach(), "amax")
    shares = (weights - peaks[edges[1]]).exp()
    return weighted_sum(x, edges, shares / torch.zeros_like(peaks).index_add(0, edges[1], shares)[edges[1]])


def along_the_middle(x, edges, _weights):
    batch = torch.stack([x, x.cos()])
    return batch.index_add(1, edges[1], batch[:, edges[0]])


PATTERNS = {
    "sum": weighted_sum,
    "mean": reduced("mean"),
    "max": reduced("amax"),
    "softmax": edge_softmax,
    "batch": along_the_middle,
}


def with_gradients(run, x, edges, weights):
    y = run(x, edges, weights)
    return [
        y.detach(),
        *torch.autograd.grad(
            y,
            (x, weights),
            torch.arange(y.numel(), device=y.device).view(y.shape).sin().to(y),
            allow_unused=True,
            materialize_grads=True,
        ),
    ]


@on_each_device
@pytest.mark.parametrize(
    ("nodes", "edges", "width", "hub"),
    [(7, 30, 5, False), (3000, 20011, 24, False), (600, 9000, 1, True), (300_000, 70_000, 4, True)],
)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_results_and_gradients_are_right_and_repeatable(pattern, nodes, edges, width, hub, device):
    x, weights = torch.randn(nodes, width, device=device), torch.rand(edges, device=device)
    inputs = x.requires_grad_(), graph(device, nodes, edges, hub=hub), weights.requires_grad_()
    run = fatwood.compile(PATTERNS[pattern], strict=True, fallback=False)
    _, first, second = (with_gradients(run, *inputs) for _ in range(3))
    exact = with_gradients(PATTERNS[pattern], x.double(), inputs[1], weights.double())
    for ours, again, theirs in zip(first, second, exact, strict=True):
        assert relative_error(ours, theirs) < 2e-4
        assert torch.equal(ours, again)


@on_each_device
@pytest.mark.parametrize("pattern", ["sum", "mean"])
def test_features_that_outgrow_the_cache(pattern, device):
    nodes = 90_001 if device == "cuda" else 9001
    test_results_and_gradients_are_right_and_repeatable(pattern, nodes, 3 * nodes, 192, True, device)


@on_each_device
def test_no_edges_and_a_bad_edge(device):
    x, edges = torch.randn(9, 4, device=device), graph(device, 9, 20)
    assert not replay(weighted_sum, x, edges[:, :0], x[:0, 0]).any()
    run, weights = torch.compile(weighted_sum, backend="fatwood"), torch.ones(20, device=device)
    edges[1, 3] = 9
    with pytest.raises((IndexError, RuntimeError), match="index out of"):
        run(x, edges, weights).cpu()
        run(x, edges, weights)


@on_each_device
@on_each_front_end
@pytest.mark.parametrize("name", ["SAGEConv", "GCNConv", "GATConv", "GraphConv"])
def test_no_tensor_with_a_row_of_features_for_each_edge_is_made(name, compile, device, largest_buffer):
    layer = getattr(import_geometric().nn, name)(64, 64).to(device)
    x, edges = torch.randn(100, 64, device=device, requires_grad=True), graph(device, 100, 4000)
    run = compile(layer)
    for _ in range(2):
        run(x, edges).sum().backward()
    assert 0 < largest_buffer() < 4000 * 64 * 4 / 2
