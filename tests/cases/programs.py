"""Whole programs whose compiled form must behave like the uncompiled one."""

import contextlib
import gc
import io
import itertools
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import fatwood
from cases.cases import CLOSE, EXACT, clones, twins
from workloads import import_geometric


def mlp(outputs=3):
    return nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, outputs))


def grads(module):
    return [p.grad for p in module.parameters()]


@contextlib.contextmanager
def settled(runs, *, is_expected=True):
    """The block compiles nothing more, runs at least so many plans, and leaves nothing to Python."""
    before = fatwood.stats()
    yield
    after = fatwood.stats()
    if is_expected:
        assert (after.graphs, after.uncompiled) == (before.graphs, before.uncompiled)
        assert after.runs - before.runs >= runs


def case_forward_hook_attached_and_removed_later(compile):
    """A hook put on an inner layer of a warm model fires at every call, and stops when it is removed."""

    def program(model, run):
        torch.manual_seed(1)
        seen, results = [], []

        def tap(_module, _inputs, output):
            seen.append(output.detach().mean())
            return output * 0.5

        results += [run(torch.randn(4, 6)) for _ in range(3)]
        handle = model[1].register_forward_hook(tap)
        results += [run(torch.randn(4, 6)) for _ in range(3)]
        handle.remove()
        results += [run(torch.randn(4, 6)) for _ in range(3)]
        return results, seen

    actual, expected = twins(mlp)
    assert_close(program(actual, compile(actual)), program(expected, expected), **CLOSE)


def case_backward_pre_hook_attached_later(compile):
    """A backward pre-hook put on a layer of a warm model clips the gradients of later steps."""
    actual, expected = twins(mlp)
    compiled = compile(actual)
    for step in range(7):
        x = torch.randn(4, 6)
        for model, run in ((actual, compiled), (expected, expected)):
            if step == 3:
                model[2].register_full_backward_pre_hook(lambda _m, given: (given[0].clamp(-0.1, 0.1),))
            model.zero_grad()
            run(x).square().sum().backward()
        assert_close(grads(actual), grads(expected), **CLOSE)


def case_optimizer_step_under_a_one_cycle_schedule(compile):
    """A compiled AdamW step follows a schedule of rate and momentum."""
    models = twins(lambda: nn.Linear(6, 3))
    optimizers = [torch.optim.AdamW(model.parameters()) for model in models]
    schedules = [torch.optim.lr_scheduler.OneCycleLR(o, max_lr=0.05, total_steps=40) for o in optimizers]
    steps = [compile(lambda: optimizers[0].step()), optimizers[1].step]

    for _ in range(14):
        x = torch.randn(4, 6)
        for model, step, schedule in zip(models, steps, schedules, strict=True):
            model.zero_grad()
            model(x).square().mean().backward()
            step()
            schedule.step()
        assert_close(models[0].state_dict(), models[1].state_dict(), **CLOSE)


def case_scheduler_built_after_the_step_is_compiled(compile):
    """A scheduler can be attached to an optimizer whose `step` was replaced by a compiled one."""
    models = twins(mlp)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9) for model in models]
    optimizers[0].step = compile(optimizers[0].step)
    schedules = [torch.optim.lr_scheduler.StepLR(o, step_size=2, gamma=0.5) for o in optimizers]
    for _ in range(5):
        x = torch.randn(4, 6)
        for model, optimizer, schedule in zip(models, optimizers, schedules, strict=True):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            schedule.step()
        assert_close(models[0].state_dict(), models[1].state_dict(), **CLOSE)


def case_forces_are_trained_after_energies(compile):
    """A model first trained on its output can then be trained on its derivative."""
    actual, expected = twins(lambda: mlp(1))
    compiled = compile(actual)
    for step in range(6):
        positions = torch.randn(5, 6, requires_grad=True)
        for model, run in ((actual, compiled), (expected, expected)):
            model.zero_grad()
            energy = run(positions).sum()
            loss = energy.square()
            if step >= 3:
                (forces,) = torch.autograd.grad(energy, positions, create_graph=True)
                loss = loss + forces.square().sum()
            loss.backward()
        assert_close(grads(actual), grads(expected), **CLOSE)


def case_derivative_taken_inside_is_differentiable(compile):
    """A derivative that the function returns can be differentiated by its caller."""

    def slope(t):
        return torch.autograd.grad((t.sin() * t).sum(), t, create_graph=True)[0]

    compiled = compile(slope)
    torch.manual_seed(0)
    for _ in range(3):
        t = torch.randn(7, requires_grad=True)
        assert_close(*[torch.autograd.grad(run(t).square().sum(), t) for run in (compiled, slope)], **CLOSE)


def case_deleted_model_frees_its_tensors(compile):
    """Nothing keeps weights, buffers, inputs or results alive once the model has been dropped."""

    def use():
        model = nn.Sequential(nn.Linear(6, 10), nn.BatchNorm1d(10), nn.ReLU())
        compiled, held = compile(model), [*model.parameters(), *model.buffers()]
        for rows in (4, 4, 5, 6):
            x = torch.randn(rows, 6)
            y = compiled(x)
            y.sum().backward()
            held += [x, y]
        return [weakref.ref(t.untyped_storage()) for t in held]

    memories = use()
    gc.collect()
    alive = [n for n, memory in enumerate(memories) if memory() is not None]
    assert not alive, f"tensors {alive} of {len(memories)} are still alive"


def case_abandoned_backward_frees_its_activations(compile):
    """A backward pass that is broken off by an error keeps nothing alive, and the next step is right."""

    def interrupt(_gradient):
        raise ValueError("skip this batch")

    actual, expected = twins(mlp)
    compiled = compile(actual)

    def abandon():
        x = torch.randn(4, 6)
        y = compiled(x)
        y.register_hook(interrupt)
        with contextlib.suppress(ValueError):
            y.sum().backward()
        return weakref.ref(x.untyped_storage())

    memories = [abandon() for _ in range(4)]
    x = torch.randn(4, 6)
    for run in (compiled, expected):
        run(x).square().sum().backward()
    assert_close(grads(actual), grads(expected), **CLOSE)
    gc.collect()
    assert [memory() for memory in memories] == [None] * 4


def case_seeding_inside_the_function(compile):
    """Seeding a private generator and the global one inside the function takes effect at every call."""

    def jitter(x, seed):
        private = torch.Generator().manual_seed(seed)
        x = x + torch.randn(x.shape, generator=private)
        torch.manual_seed(seed + 1)
        return x, torch.rand(x.shape) * 2

    compiled, noises = compile(jitter), {}
    for n, seed in enumerate((5, 5, 5, 6, 7, 5)):
        x = torch.full((3, 4), float(n))
        actual, expected = [(*run(x, seed), torch.rand(2)) for run in (compiled, jitter)]
        assert_close(actual[0], expected[0], **CLOSE)
        assert_close(actual[1:], noises.setdefault(seed, actual[1:]), **EXACT)
        if compile is fatwood.compile:  # The backend draws numbers of its own from the global seed.
            assert_close(actual, expected, **CLOSE)
    assert not torch.equal(noises[5][0], noises[6][0])


def case_python_shuffle_draws_anew(compile):
    """An order drawn with Python's `random` inside the function is new at every call."""

    def mix(views):
        order = list(range(5))
        random.shuffle(order)
        return views[order] * 2 + views[random.sample(range(5), 1)]

    def program(run):
        random.seed(3)
        return [run(torch.arange(10.0).view(5, 2) + n) for n in range(5)], random.random()

    assert_close(program(compile(mix)), program(mix), **EXACT)


def case_each_request_brings_its_own_generator(compile):
    """A sampler given a new generator for each request draws from that one."""

    def denoise(latent, generator):
        return latent * 0.9 + 0.1 * torch.randn(latent.shape, generator=generator)

    def request(run, seed):
        generator, latent = torch.Generator().manual_seed(seed), torch.ones(2, 8)
        for _ in range(3):
            latent = run(latent, generator)
        return latent, torch.rand(1, generator=generator)

    compiled = compile(denoise)
    for seed in range(18):
        assert_close(request(compiled, seed), request(denoise, seed), **CLOSE)
    with settled(runs=3):
        assert_close(request(compiled, 99), request(denoise, 99), **CLOSE)


class Saturating(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return result.clamp(-1, 1) - 0.25 if func is torch.sub else result


def case_subclass_override_applies_once(compile):
    """A tensor subclass that changes an operator's result does so once, and the result keeps the class."""

    def difference(a, b):
        return torch.sub(a, b) * 3

    compiled = compile(difference)
    torch.manual_seed(0)
    for kind in (Saturating, Saturating, Saturating, torch.Tensor, torch.Tensor, Saturating):
        a, b = (torch.randn(9).as_subclass(kind) for _ in range(2))
        actual, expected = compiled(a, b), difference(a, b)
        assert type(actual) is type(expected), f"{type(actual)} for {type(expected)}"
        assert_close(actual.tolist(), expected.tolist(), **CLOSE)


def case_weights_are_swapped_under_a_live_model(compile):
    """An offloader may exchange a warm model's parameters with `swap_tensors` between calls."""
    actual, expected = twins(mlp)
    compiled = compile(actual)
    with torch.no_grad():
        for _ in range(4):
            for _ in range(2):
                x = torch.randn(4, 6)
                assert_close(compiled(x), expected(x), **CLOSE)
            for pair in zip(actual.parameters(), expected.parameters(), strict=True):
                stored = torch.randn_like(pair[0])
                for parameter in pair:
                    torch.utils.swap_tensors(parameter, nn.Parameter(stored.clone()))


def case_threads_share_a_cold_model(compile):
    """Threads that start together on one model, each with its own sizes, all get their own results."""
    actual, expected = twins(mlp)
    compiled, gate = compile(actual), threading.Barrier(4)

    def serve(worker):
        generator = torch.Generator().manual_seed(worker)
        gate.wait(60)
        with torch.no_grad():
            for request in range(6):
                x = torch.randn(2 + worker + 3 * request, 6, generator=generator)
                assert_close(compiled(x), expected(x), **CLOSE)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))


def case_retain_grad_on_an_argument(compile):
    """Asking inside the function for an activation's gradient to be kept fills in its `.grad`."""

    def head(features, weight):
        features.retain_grad()
        return (features @ weight).tanh().sum()

    def program(run):
        torch.manual_seed(0)
        kept = []
        for _ in range(3):
            features = torch.randn(3, 4, requires_grad=True).exp()
            run(features, torch.randn(4, 2) / 4).backward()
            kept.append(features.grad)
        return kept

    assert_close(program(compile(head)), program(head), **CLOSE)


def case_saved_tensor_hooks_around_the_call(compile):
    """Hooks that move saved activations elsewhere are called by a warm model, and gradients are right."""
    actual, expected = twins(mlp)
    compiled, shelf = compile(actual), []

    def pack(tensor):
        shelf.append(tensor.detach().double())
        return len(shelf) - 1, tensor.dtype

    for step in range(6):
        x = torch.randn(4, 6)
        shelf.clear()
        hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda slip: shelf[slip[0]].to(slip[1]))
        with hooks if step >= 3 else contextlib.nullcontext():
            y = compiled(x)
        assert bool(shelf) == (step >= 3)
        y.square().sum().backward()
        expected(x).square().sum().backward()
        assert_close(grads(actual), grads(expected), **CLOSE)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = mlp(), mlp()

    def forward(self, x):
        return self.first(x), self.second(x)


def case_unused_head_gets_no_gradient(compile):
    """The weights behind a result that the loss ignores keep a gradient of None, so they do not decay."""
    actual, expected = twins(TwoHeads)
    compiled = compile(actual)
    for head in (0, 0, 1, 0, 1):
        x = torch.randn(4, 6)
        for model, run in ((actual, compiled), (expected, expected)):
            model.zero_grad()
            run(x)[head].square().sum().backward()
        assert [g is None for g in grads(actual)] == [g is None for g in grads(expected)], "zeros for None"
        assert_close(grads(actual), grads(expected), **CLOSE)


def case_dual_input_keeps_its_tangent(compile):
    """A warm function given a forward-mode dual tensor returns the tangent too."""

    def field(x):
        return (x * x.cos()).cumsum(0)

    compiled = compile(field)
    torch.manual_seed(0)
    for _ in range(3):
        x = torch.randn(6)
        assert_close(compiled(x), field(x), **CLOSE)
    for _ in range(3):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(torch.randn(6), torch.randn(6))
            assert_close(*[tuple(forward_ad.unpack_dual(run(dual))) for run in (compiled, field)], **CLOSE)


def case_iterators_advance_at_every_call(compile):
    """An iterator that the function is given, and one that it closes over, each move on once a call."""

    def program(wrap):
        ticks, rates = itertools.count(1), enumerate([0.5, 0.25, 2.0, 4.0, 8.0, 16.0])

        def step(x, source):
            position, rate = next(source)
            return x * rate + position + next(ticks)

        run = wrap(step)
        return [run(torch.full((3,), float(n)), rates) for n in range(5)], next(ticks), next(rates)

    assert_close(program(compile), program(lambda f: f), **EXACT)


def case_thread_local_state_is_read_per_thread(compile):
    """A tensor and a switch kept in `threading.local` are those of the calling thread."""
    context = threading.local()

    def prefix(x):
        joined = torch.cat([context.prompt, x])
        return joined.flip(0) if context.reverse else joined

    compiled = compile(prefix)

    def serve(user):
        for turn in range(3):
            context.prompt, context.reverse = torch.full((2,), 10.0 * user + turn), user % 2 == 1
            x = torch.arange(3.0) + turn
            assert_close(compiled(x), prefix(x), **EXACT)

    serve(0)
    for user in (1, 2, 3):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(serve, user).result()


def case_sampled_graphs_of_every_size(compile):
    """A graph network trained on sampled batches of ever new node and edge counts stops compiling."""
    actual, expected = twins(lambda: import_geometric().nn.GraphSAGE(6, 8, num_layers=2, out_channels=3))
    compiled = compile(actual)

    def train(sizes):
        for nodes in sizes:
            x, edges = torch.randn(nodes, 6), torch.randint(nodes, (2, 3 * nodes + nodes % 5))
            for model, run in ((actual, compiled), (expected, expected)):
                model.zero_grad()
                run(x, edges)[:4].square().mean().backward()
            assert_close(grads(actual), grads(expected), **CLOSE)

    train([21, 34, 27, 45])
    with settled(runs=6):
        train([19, 58, 33])


def case_whole_model_is_saved_and_loaded(compile):
    """A warm compiled model survives `torch.save`, and the loaded one has weights of its own."""
    actual, expected = twins(mlp)
    compiled, file = compile(actual), io.BytesIO()
    for _ in range(3):
        compiled(torch.randn(4, 6))
    torch.save(compiled, file)
    nn.init.zeros_(actual[0].weight)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    for _ in range(3):
        x = torch.randn(4, 6)
        assert_close(loaded(x), expected(x), **CLOSE)


def case_compiled_model_is_truthy(compile):
    """`if teacher:` holds for a compiled model that has no length."""
    actual, expected = twins(TwoHeads)
    teacher = compile(actual)
    for _ in range(3):
        x = torch.randn(4, 6)
        assert_close(teacher(x) if teacher else None, expected(x), **CLOSE)


def case_error_from_the_data_is_caught_inside(compile):
    """An integer division by zero that first happens in a later call reaches the function's own handler."""

    def share(total, people):
        try:
            return total // people
        except RuntimeError:
            return torch.full_like(total, -1)

    compiled = compile(share)
    for n, divisor in enumerate((3, 4, 5, 0, 2, 0)):
        total, people = torch.arange(5) + 20 * n, torch.tensor([1, 2, divisor, 7, 9])
        assert_close(compiled(total, people), share(total, people), **EXACT)


def case_class_level_list_grows(compile):
    """A list that belongs to the model's class gets an entry at every call."""

    def program(wrap):
        class Probe(nn.Module):
            history = []  # noqa: RUF012

            def forward(self, x):
                y = x.softmax(-1)
                Probe.history.append(y.amax())
                return y

        probe = Probe()
        probe.forward = wrap(probe.forward)
        return [probe(torch.arange(4.0) * n) for n in range(5)], Probe.history

    assert_close(program(compile), program(lambda f: f), **CLOSE)


def case_batch_norm_with_a_cumulative_average(compile):
    """Batch norm with `momentum=None` weighs every batch equally."""
    actual, expected = twins(
        lambda: nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5, momentum=None), nn.ReLU())
    )
    compiled = compile(actual)

    def calibrate(count):
        for n in range(count):
            x = torch.randn(8, 6) + n
            assert_close(compiled(x), expected(x), **CLOSE)
            assert_close(list(actual.buffers()), list(expected.buffers()), **CLOSE)

    calibrate(6)
    with settled(runs=3, is_expected=compile is fatwood.compile):
        calibrate(3)


def case_scheduled_float_reaches_operator_parameters(compile):
    """A float that changes at every call is current both as a factor and as an operator's parameter."""

    def losses(x, target, heat):
        scaled, heads = x * heat, x.view(1, 1, 4, 6)
        return (
            F.layer_norm(scaled, (6,), eps=heat / 2),
            F.smooth_l1_loss(scaled, target, beta=heat + 0.1),
            F.scaled_dot_product_attention(heads, heads, heads, scale=1 / heat),
            F.interpolate(scaled[None], scale_factor=heat + 1),
        )

    compiled = compile(losses)
    torch.manual_seed(0)
    for heat in (0.5, 0.75, 1.25, 2.0, 0.3, 0.75):
        x, target = torch.randn(2, 4, 6)
        assert_close(compiled(x, target, heat), losses(x, target, heat), **CLOSE)


def case_step_counter_on_the_module(compile):
    """A module that counts its calls in an int attribute keeps count."""

    class Warming(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.calls = mlp(), 0

        def forward(self, x):
            self.calls += 1
            return self.body(x).relu()

    actual, expected = twins(Warming)
    compiled = compile(actual)

    def run(count):
        for _ in range(count):
            x = torch.randn(4, 6)
            assert_close(compiled(x), expected(x), **CLOSE)
            assert actual.calls == expected.calls

    run(20)
    with settled(runs=3, is_expected=compile is fatwood.compile):
        run(3)


def case_short_lived_modules_as_arguments(compile):
    """A function given a newly built module at every call uses its weights, and stops compiling."""

    def fitness(candidate, x):
        return candidate(x).square().mean()

    compiled = compile(fitness)

    def search(count):
        for _ in range(count):
            candidate, x = mlp(), torch.randn(4, 6)
            assert_close(compiled(candidate, x), fitness(candidate, x), **CLOSE)

    torch.manual_seed(0)
    search(20)
    with settled(runs=3):
        search(3)


def case_sparse_embedding_gradient(compile):
    """An embedding with `sparse=True` gets a sparse gradient that SparseAdam accepts."""
    models = twins(lambda: nn.Sequential(nn.Embedding(20, 6, sparse=True), mlp()))
    optimizers = [torch.optim.SparseAdam(model[0].parameters(), lr=0.1) for model in models]
    runs = [compile(models[0]), models[1]]
    for _ in range(4):
        ids = torch.randint(20, (3, 4))
        for run, optimizer in zip(runs, optimizers, strict=True):
            optimizer.zero_grad()
            run(ids).square().sum().backward()
            optimizer.step()
        assert_close(models[0].state_dict(), models[1].state_dict(), **CLOSE)


def case_experts_get_changing_numbers_of_tokens(compile):
    """Routing by `torch.where` is right for any load, with idle experts too."""

    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))

        def forward(self, tokens, choice):
            result = torch.zeros_like(tokens)
            for number, expert in enumerate(self.experts):
                (rows,) = torch.where(choice == number)
                result.index_add_(0, rows, F.silu(expert(tokens[rows])))
            return result

    actual, expected = twins(Routed)
    compiled = compile(actual)

    def train(loads):
        for load in loads:
            tokens, choice = torch.randn(24, 6), torch.arange(3).repeat_interleave(torch.tensor(load))
            for model, run in ((actual, compiled), (expected, expected)):
                model.zero_grad()
                run(tokens, choice).square().sum().backward()
            assert_close(grads(actual), grads(expected), **CLOSE)

    train([(8, 9, 7), (5, 11, 8), (12, 3, 9), (0, 14, 10), (1, 0, 23), (4, 7, 13)])
    with settled(runs=3, is_expected=compile is fatwood.compile):
        train([(2, 17, 5), (9, 10, 5), (15, 2, 7)])


def case_bfloat16_gradient_at_a_rounded_bound(compile):
    """Values that equal a clipping bound only after rounding to bfloat16 get eager's gradient."""

    def clip(x):
        return F.hardtanh(x, -0.3, 0.9)

    compiled = compile(clip)
    for n in range(3):
        x = torch.tensor([-0.3, 0.9, 0.1 * n, 2.0, -0.9] * 13, dtype=torch.bfloat16).roll(n).requires_grad_()
        assert_close(*[torch.autograd.grad(run(x).sum(), x) for run in (compiled, clip)], **EXACT)


def case_extremes_of_eight_bit_rows(compile):
    """Minima of positive bytes and maxima of negative ones ignore the unused lanes of a vector."""

    def extremes(pixels, levels):
        return pixels.min(), pixels.argmin(), levels.max(), levels.argmax(), pixels.amin(1), levels.amax(1)

    compiled = compile(extremes)
    torch.manual_seed(0)
    for width in (19, 19, 19, 37, 70, 5):
        pixels = torch.randint(3, 256, (2, width), dtype=torch.uint8)
        levels = torch.randint(-128, -2, (2, width), dtype=torch.int8)
        assert_close(compiled(pixels, levels), extremes(pixels, levels), **EXACT)


def case_attribute_points_at_another_slot(compile):
    """A write through an attribute that was pointed at another slice of a buffer lands in that slice."""

    class Slots(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("store", torch.zeros(5, 4))
            self.current = self.store[0]

        def forward(self, x):
            self.current.add_(x)
            return self.store.sum(0)

    actual, expected = twins(Slots)
    compiled = compile(actual)
    for slot in (0, 0, 3, 1, 4, 3):
        x = torch.randn(4)
        actual.current, expected.current = actual.store[slot], expected.store[slot]
        assert_close(compiled(x), expected(x), **CLOSE)
        assert_close(actual.store, expected.store, **CLOSE)


def case_rank_changed_through_an_alias_of_the_input(compile):
    """`unsqueeze_` on a conversion that did nothing changes the shape of the caller's tensor."""

    def batch(image):
        same = image.to(torch.float32)
        same.unsqueeze_(0)
        return same * 2

    compiled = compile(batch)
    torch.manual_seed(0)
    for _ in range(3):
        actual, expected = clones(*[torch.randn(3, 5)] * 2)
        assert_close(compiled(actual), batch(expected), **CLOSE)
        assert_close(actual, expected, **EXACT)


def case_adapter_weight_set_through_the_wrapper(compile):
    """A compiled diffusers model is still a `ModelMixin`, and follows a new weight for its adapter."""
    from diffusers import ModelMixin
    from diffusers.loaders import PeftAdapterMixin
    from peft import LoraConfig

    class Denoiser(ModelMixin, PeftAdapterMixin):
        def __init__(self):
            super().__init__()
            self.project = nn.Linear(6, 6)
            self.add_adapter(LoraConfig(r=2, target_modules=["project"], init_lora_weights=False), "style")

        def forward(self, x):
            return self.project(x).tanh()

    actual, expected = twins(Denoiser)
    compiled = compile(actual)
    assert isinstance(compiled, ModelMixin), "it is not a ModelMixin"
    with torch.no_grad():
        for weight in (1.0, 1.0, 0.5, 0.25, 0.0, 0.8):
            x = torch.randn(4, 6)
            for model in (compiled, expected):
                model.set_adapters(["style"], [weight])
            assert_close(compiled(x), expected(x), **CLOSE)


def case_independent_results_get_separate_backward_passes(compile):
    """Pieces of one call that share no saved tensor can each have a backward pass of their own."""

    def pieces(x):
        return x.unbind(0)

    compiled = compile(pieces)
    torch.manual_seed(0)
    for _ in range(3):
        actual, expected = clones(*[torch.randn(3, 4, requires_grad=True)] * 2)
        for run, x in ((compiled, actual), (pieces, expected)):
            for piece in run(x):
                piece.square().sum().backward()
        assert_close(actual.grad, expected.grad, **CLOSE)


def case_leaf_made_inside_collects_a_gradient(compile):
    """A leaf that the function makes and returns gets the gradient of the other result."""

    def perturb(x):
        delta = torch.zeros(x.shape, requires_grad=True)
        return delta, (x + delta).tanh().sum()

    def attack(run, x):
        delta, loss = run(x)
        loss.backward()
        return delta.grad

    compiled = compile(perturb)
    torch.manual_seed(0)
    for _ in range(3):
        x = torch.randn(5)
        assert_close(attack(compiled, x), attack(perturb, x), **CLOSE)
