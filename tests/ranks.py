"""Trains on each rank of `torchrun`, and compares with eager. test_distributed.py starts it."""

import argparse
import copy
import itertools
import os

import torch
import torch.distributed as dist
import torch.distributed.fsdp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import fatwood

WIDTH, DEPTH, STEPS = 256, 4, 4


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(WIDTH)
        self.up, self.down = torch.nn.Linear(WIDTH, 2 * WIDTH), torch.nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(torch.nn.functional.gelu(self.up(self.norm(x))))


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(Block() for _ in range(DEPTH))
        self.head = torch.nn.Linear(WIDTH, 1)  # The second rank's shard of it is empty.

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.square().mean() + self.head(x).square().mean()


def replicated(model, note_collective):
    def reduce(group, bucket):
        note_collective()
        return allreduce_hook(group, bucket)

    model = DistributedDataParallel(model, bucket_cap_mb=1)
    model.register_comm_hook(None, reduce)
    return model


def sharded(model, note_collective):
    mesh = init_device_mesh(next(model.parameters()).device.type, (dist.get_world_size(),))
    for module in (*model.blocks, model):
        torch.distributed.fsdp.fully_shard(module, mesh=mesh)
    for block in model.blocks:
        block.up.weight.register_post_accumulate_grad_hook(lambda _: note_collective())
    return model


def backend(model):
    return torch.compile(model, backend="fatwood")


WAYS = {
    "ddp, backend": lambda model, note: backend(replicated(model, note)),
    "ddp, capture": lambda model, note: fatwood.compile(replicated(model, note)),
    "ddp, capture inside": lambda model, note: replicated(fatwood.compile(model), note),
    "fsdp, backend": lambda model, note: backend(sharded(model, note)),
    "fsdp, capture": lambda model, note: fatwood.compile(sharded(model, note)),
}


def whole(tensor):
    return getattr(tensor, "full_tensor", tensor.clone)().detach()


def train(prepare, model, batches):
    """Each step's loss and gradients, and how many plans the last step ran after its first collective."""
    marks, history = [], []
    run = prepare(model, lambda: marks.append(fatwood.stats().runs))
    optimizer = torch.optim.SGD(run.parameters(), lr=0.05)
    for batch in batches:
        marks.clear()
        optimizer.zero_grad()
        loss = run(batch)
        loss.backward()
        gradients = [whole(p.grad) for p in model.parameters()]
        history.append((loss.detach(), gradients))
        optimizer.step()
    return history, fatwood.stats().runs - marks[0]


def train_in_steps(wrap, compile, model, batches):
    """Only the whole step is compiled. It also gives the count of plans at the marks of its last call."""
    marks, collectives = [], []
    run = wrap(model, lambda: collectives.append(fatwood.stats().runs))
    optimizer = torch.optim.AdamW(run.parameters(), lr=1e-3, eps=1e-3)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    @compile
    def step(batch):
        optimizer.zero_grad()
        marks.append(fatwood.stats().runs)
        loss = run(batch)
        marks.append(fatwood.stats().runs)
        loss.backward()
        marks.append(fatwood.stats().runs)
        norm = torch.nn.utils.clip_grad_norm_(run.parameters(), 0.5)
        marks.append(fatwood.stats().runs)
        optimizer.step()
        marks.append(fatwood.stats().runs)
        return loss.detach(), norm

    history = []
    for batch in batches:
        collectives.clear()
        history.append([whole(result) for result in step(batch)])
        schedule.step()
    for weight in model.parameters():
        state = optimizer.state[weight]
        assert type(state["exp_avg"]) is type(weight.grad)
        history.append([whole(tensor) for tensor in (weight, weight.grad, *state.values())])
    return history, marks[-5:], collectives[0]


def compare_steps(name, model, batches):
    fatwood.reset()
    wrap = replicated if "ddp" in name else sharded
    expected, *_ = train_in_steps(wrap, lambda step: step, copy.deepcopy(model), batches)
    actual, marks, first_collective = train_in_steps(wrap, fatwood.compile, copy.deepcopy(model), batches)
    torch.testing.assert_close(actual, expected, msg=lambda message: f"{name}, whole step: {message}")
    assert all(norm > 0.5 for _, norm in actual[: len(batches)]), "nothing was clipped"
    forward, backward, clipping, update = (end - start for start, end in itertools.pairwise(marks))
    stats = fatwood.stats()
    assert forward == backward >= DEPTH, (name, marks, stats)
    assert (clipping, update) == (1 if "ddp" in name else 2, 1), (name, marks, stats)
    assert marks[1] < first_collective < marks[2], (name, marks, first_collective)
    assert not stats.fallbacks and all("<locals>.step" in reason for reason in stats.uncompiled), stats


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("ways", nargs="+", choices=WAYS)
    given = parser.parse_args()
    device = given.device
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    torch.manual_seed(0)
    model = Network().to(device)
    torch.manual_seed(1 + dist.get_rank())
    batches = torch.randn(STEPS, 8, WIDTH, device=device)
    for name in given.ways:
        fatwood.reset()
        expected, _ = train(replicated if "ddp" in name else sharded, copy.deepcopy(model), batches)
        actual, overlapped = train(WAYS[name], copy.deepcopy(model), batches)
        torch.testing.assert_close(actual, expected, msg=lambda message, name=name: f"{name}: {message}")
        stats = fatwood.stats()
        assert overlapped and not stats.fallbacks and not stats.uncompiled, (name, overlapped, stats)
        if name.endswith("capture"):
            compare_steps(name, model, batches)
        print(f"{name}: matches eager, with {stats.graphs} graphs", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
