"""Seeded random functions with several results, and random things to ask of autograd about them.

The operators are few, since the subject is the shape of the graph: what is shared, returned, viewed, detached
or overwritten, and which gradients are taken in what order.
"""

import argparse
import random
import sys

import torch

import fatwood

WIDTH = 4


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * -ctx.factor, None


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        grown = x.tanh()
        ctx.save_for_backward(grown, y)
        return grown, x * y

    @staticmethod
    def backward(ctx, first, second):  # Not the derivative.
        grown, y = ctx.saved_tensors
        return first * grown + second * y.sin(), second * grown


def frozen(x):
    with torch.no_grad():
        return x.cos()


def assembled(x, y):
    whole = x * 2
    part = whole[:, :2]
    whole[:, 1:] = y[:, 1:].sin()
    return whole + part.sum()


STEPS = [
    "F.linear({a}, weights[{k}], biases[{k}])",
    "F.linear({a}, weights[{k}], biases[{k}]).relu_()",
    "F.layer_norm({a}, (WIDTH,), None, biases[{k}], 0.5)",
    "F.batch_norm({a}, mean, variance, biases[{k}], None, True, eps=0.5)",
    "F.dropout({a}, 0.25)",
    "F.silu({a})",
    "{a}.tanh()",
    "{a}.softmax(-1)",
    "{a} + {b}",
    "{a} + biases[{k}]",
    "({a} - center) * {b}",
    "{a}.sin() * {b}.detach()",
    "{a} * frozen({b})",
    "{a}[:, :]",
    "F.linear({a}[None], weights[{k}]).relu_().flatten(0, 1)",
    "({a} * 2)[:, :].add_({b})",
    "assembled({a}, {b})",
    "{a}[:1].expand_as({a})",
    "torch.cat([{a}, {b}], 1).chunk(2, 1)[1]",
    "Reversed.apply({a}, 0.5)",
    "Pair.apply({a}, {b})[0]",
    "torch.sub(*Pair.apply({a}, {b}))",
]


def random_source(draw):
    names, lines = ["x", "y"], []
    for n in range(draw.randint(2, 8)):
        a, b = draw.choice(names[-3:]), draw.choice(names)
        lines.append(f"v{n} = " + draw.choice(STEPS).format(a=a, b=b, k=draw.randrange(4)))
        names.append(f"v{n}")
    results = {names[-1], *draw.sample(names[2:], draw.randint(0, min(3, len(names) - 2)))}
    return "\n    ".join(["def function(x, y):", *lines, f"return [{', '.join(sorted(results))}]"])


def _weighed(results):
    return sum((result * torch.randn(result.shape)).sin().sum() for result in results)


def _ask(draw, results, leaves, seen, is_freed):
    """Takes one gradient, and adds what it shows to `seen`. Returns whether part of the graph is freed."""
    some = draw.sample(results, draw.randint(1, len(results)))
    ends = draw.sample(results + leaves, 3)
    way, retains = draw.randrange(3 * is_freed, 7), draw.random() < 0.5
    if way == 0:
        seen += torch.autograd.grad(_weighed(some), ends, retain_graph=True, allow_unused=True)
    elif way == 1:
        slopes = torch.autograd.grad(_weighed(some), ends, create_graph=True, allow_unused=True)
        slopes = [slope for slope in slopes if slope is not None and slope.requires_grad]
        seen += slopes
        if slopes:
            seen += torch.autograd.grad(
                _weighed(slopes), ends + leaves, retain_graph=True, materialize_grads=True
            )
    elif way == 2 and not any(result.retains_grad for result in results):  # It would keep a batched one.
        tangents = torch.randn(2, *some[0].shape)
        seen += torch.autograd.grad(
            some[0], ends, tangents, retain_graph=True, allow_unused=True, is_grads_batched=True
        )
    elif way == 3:
        draw.choice(results).register_hook(lambda gradient: None if gradient is None else gradient * 2)
    elif way == 4:
        draw.choice(results).retain_grad()
    else:
        _weighed(some).backward(retain_graph=retains)
        return is_freed or not retains
    return is_freed


def observe(seed, compile, limit=None):
    """What each of three calls shows. A call ends at its first error, or at the length given in `limit`."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    state = {
        "weights": [torch.nn.Parameter(torch.randn(WIDTH, WIDTH).double() / 2) for _ in range(4)],
        "biases": [torch.nn.Parameter(torch.randn(WIDTH).double()) for _ in range(4)],
        **{name: torch.ones(WIDTH).double() for name in ("mean", "variance", "center")},
    }
    space = globals() | state | {"F": torch.nn.functional}
    exec(random_source(draw), space)
    run, calls = compile(space["function"]), []
    for call, rows in enumerate([3, 3, 3] if seed % 4 else [3, 5, 6]):
        draw = random.Random(f"{seed} {call}")
        torch.manual_seed(call)
        x, y = (torch.randn(rows, WIDTH).double().requires_grad_() for _ in range(2))
        leaves = [x, y, *state["weights"], *state["biases"]]
        for leaf in leaves:
            leaf.grad = None
        results, answers, is_freed = run(x, y.exp()), [], False
        for _ in range(limit[call] if limit else 4):
            try:
                is_freed = _ask(draw, results, leaves, seen := [*results], is_freed)
            except RuntimeError:
                if limit:
                    raise
                break
            seen += [t.grad for t in results + leaves if t.is_leaf or t.retains_grad]
            answers.append([t if t is None else t.detach().clone() for t in seen])
        calls.append(answers)
    return calls


def check_seed(seed):
    fatwood.reset()
    expected = observe(seed, lambda function: function)
    actual = observe(seed, fatwood.compile, list(map(len, expected)))
    torch.testing.assert_close(actual, expected)
    stats = fatwood.stats()
    refusals = [reason for reason in stats.uncompiled if "its backward pass runs in eager" not in reason]
    assert all("overlaps itself" in reason for reason in refusals), refusals
    assert stats.runs or refusals or not any(expected)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    args = parser.parse_args()
    failures = 0
    for seed in range(args.first, args.first + args.count):
        try:
            check_seed(seed)
        except Exception as error:
            failures += 1
            print(f"seed {seed}\n{random_source(random.Random(seed))}\n{error!r:.400}\n", flush=True)
    print(f"{args.count} programs, {failures} wrong")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
