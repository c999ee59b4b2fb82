"""What the tests of training steps share. A program runs in eager and compiled, and its state is compared."""

import torch

import fatwood


def network(device="cpu", *, dropout=0.0):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(8, 16), torch.nn.LayerNorm(16), torch.nn.GELU(), torch.nn.Dropout(dropout)]
    return torch.nn.Sequential(*layers, torch.nn.Linear(16, 4)).to(device)


def batches(count, device="cpu"):
    noise = torch.Generator().manual_seed(1)
    for _ in range(count):
        x = torch.randn(12, 8, generator=noise)
        yield x.to(device), x[:, :4].argmax(1).to(device)


def state_of(optimizer):
    """A copy of its weights, their gradients, its own state and its settings."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    settings = [
        {name: value for name, value in group.items() if isinstance(value, float | torch.Tensor)}
        for group in optimizer.param_groups
    ]
    own = [dict(optimizer.state.get(weight, {})) for weight in weights]
    state = {"weights": weights, "grads": [w.grad for w in weights], "own": own, "settings": settings}
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), state)


def strictly(function):
    return fatwood.compile(function, strict=True, fallback=False)


def assert_trains_alike(program, compile=strictly, *, runs=1, graphs=None, rtol=1e-4, atol=1e-5):
    """The program takes a compiler, and yields what is to be compared. At least `runs` plans must run."""
    torch.manual_seed(0)
    expected = list(program(lambda function: function))
    torch.manual_seed(0)
    before = fatwood.stats()
    actual = list(program(compile))
    after = fatwood.stats()
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    assert after.runs - before.runs >= runs, after.uncompiled
    assert graphs is None or after.graphs - before.graphs <= graphs
