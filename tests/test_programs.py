"""The corners of PyTorch that real programs use."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import fatwood
from support import assert_matches_eager, compiled, needs_gpu, needs_torch, on_each_device, on_each_front_end


def sliced_by_item(x, count):
    length = count.item()
    torch._check(length >= 0)
    torch._check(length <= x.shape[0])
    return x[:length].sum(0) * length, torch.ones(length, device=x.device)


DATA_DEPENDENT = {
    "nonzero": lambda x, _: (x > 0).nonzero() * 2,
    "mask": lambda x, _: (x[x > 0].exp().sum(), x[x[:, 0] > 0].softmax(1) @ x.T),
    "nothing_selected": lambda x, _: (x[x > 100].sum(), x[x[:, 0] > 100].T @ x[x[:, 0] > 100][:, :1].exp()),
    "unique": lambda x, _: x.round().unique() + 1,
    "repeats": lambda x, n: x.repeat_interleave(n.expand(x.shape[0]), 0).relu(),
    "int_item": sliced_by_item,
    "float_item": lambda x, _: x * x.max().item() + 1,
}
LATER = dict.fromkeys(["mask", "int_item"], needs_torch("2.6", "cannot trace these as one graph"))


@on_each_device
@pytest.mark.parametrize("name", [pytest.param(name, marks=LATER.get(name, ())) for name in DATA_DEPENDENT])
@needs_torch("2.5", "cannot trace them whole")
def test_sizes_that_depend_on_data(name, device):
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        for count in (3, 0, 6):
            inputs = torch.randn(6, 5, device=device), torch.tensor(count, device=device)
            assert_matches_eager(DATA_DEPENDENT[name], *inputs, fallback=True, check_stride=False)
    assert fatwood.stats().graphs == 1


def test_gradients_through_a_mask():
    def masked(x):
        return (x[x > 0].sin() * 2).sum()

    x = torch.randn(30, requires_grad=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        torch.testing.assert_close(*[torch.autograd.grad(run(x), x) for run in (compiled(masked), masked)])


@on_each_device
@needs_torch("2.5", "has no while_loop")
def test_cond_and_while_loop(device):
    def program(x):
        y = torch.cond(x.sum() > 0, lambda x: x.sin() * 2, lambda x: x.cos() - 1, (x + 1,))
        _, y = torch.while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, y * y), (x.new_zeros(()), y))
        return y + 1

    for sign in (1, -1):
        assert_matches_eager(program, sign * (torch.rand(4, 5, device=device) + 2), fallback=True)
    assert fatwood.stats().graphs == 1


@needs_torch("2.5", "has no gradient of cond")
def test_gradients_through_cond():
    def program(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)).sum()

    x = torch.rand(5, requires_grad=True)
    torch.testing.assert_close(torch.autograd.grad(compiled(program)(x), x)[0], 2 * (2 * x).cos())


@torch.library.custom_op("fatwood_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return (x**3).T.contiguous().T  # Other strides than the fake kernel's.


cube.register_fake(lambda x: x.new_empty(x.shape))
cube.register_autograd(
    lambda ctx, gradient: 3 * gradient * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("fatwood_tests::add_into", mutates_args=["total"])
def add_into(total: torch.Tensor, x: torch.Tensor) -> None:
    total += x


@on_each_device
def test_custom_operators(device):
    x = torch.randn(4, 6, device=device, requires_grad=True)
    torch.testing.assert_close(
        torch.autograd.grad(compiled(lambda x: cube(x + 1).sum())(x), x)[0], 3 * (x + 1) ** 2
    )
    assert fatwood.stats().fallbacks == {"fatwood_tests.cube.default": 1}

    def accumulate(total, x):
        before = total * 1
        add_into(total[1:], x[1:] * 2)
        return before + total

    assert_matches_eager(accumulate, *torch.randn(2, 4, 6, device=device), fallback=True)


@needs_gpu
def test_a_users_triton_kernel():
    from triton_kernel import double

    def program(x):
        out = torch.empty_like(x)
        double[(1,)](x + 1, out, 64)
        return out - 1

    assert_matches_eager(program, torch.randn(64, device="cuda"), fallback=True)


@on_each_device
def test_autocast_in_training(device):
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.LayerNorm(32), torch.nn.Linear(32, 4)).to(
        device
    )
    x = torch.randn(8, 16, device=device)

    def step(run):
        with torch.autocast(device, torch.bfloat16):
            y = run(x)
        return y, torch.autograd.grad(y.float().square().mean(), list(model.parameters()))

    torch.testing.assert_close(step(compiled(model)), step(model), rtol=3e-2, atol=3e-2)


@on_each_device
def test_checkpointing_reuses_the_dropout_mask(device):
    x = torch.rand(50, 20, device=device).add(1).requires_grad_()
    y = compiled(lambda x: checkpoint(lambda x: F.dropout(x * 3, 0.5), x, use_reentrant=False))(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], (y != 0) * 6.0)


def test_a_tensor_subclass():
    def program(x):
        return (x @ x.T).sin()

    x = TwoTensor(torch.randn(3, 4), torch.randn(3, 4)).requires_grad_()
    results = [
        (y := run(x), torch.autograd.grad(y.sum(), x)[0])
        for run in (compiled(program, fallback=False), program)
    ]
    torch.testing.assert_close(*[[(part.a, part.b) for part in parts] for parts in results])


def test_complex_tensors_pass_between_atens_steps():
    def rotate(x, angles, out):
        turned = torch.view_as_complex(x * 2) * torch.polar(torch.ones_like(angles), angles)
        out.copy_(turned.conj())
        return torch.view_as_real(turned) + 1, turned.conj().imag * 2

    assert_matches_eager(
        rotate, torch.randn(5, 2), torch.randn(5), torch.zeros(5, dtype=torch.cfloat), fallback=True
    )


@pytest.mark.filterwarnings("ignore:Fatwood runs this graph through ATen")
def test_inputs_that_share_memory():
    def program(a, b):
        a.add_(1)
        return a * b

    run = compiled(program)
    for split in (lambda x: (x[:4], x[4:]), lambda x: (x[:4], x[2:6]), lambda x: (x[::2], x[1::2])):
        ours, theirs = torch.arange(8.0), torch.arange(8.0)
        torch.testing.assert_close((run(*split(ours)), ours), (program(*split(theirs)), theirs))


@needs_gpu
def test_a_graph_that_mixes_devices():
    def program(x, scale, table):
        y = (x.cuda() * scale + table[x.long().abs() % 4]).softmax(1)
        return y, y.cpu().T + x.T

    assert_matches_eager(program, torch.randn(5, 7) * 3, torch.tensor(0.5), torch.randn(4, device="cuda"))


@needs_gpu
def test_misaligned_inputs_and_another_stream():
    run, whole = compiled(lambda x: (x * 2).softmax(0)), torch.randn(1025, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for x in (whole[:1024], whole[1:]):
            torch.testing.assert_close(run(x), (x * 2).softmax(0))


@needs_gpu
def test_every_step_can_be_captured_in_a_cuda_graph():
    def program(x, weight):
        return F.scaled_dot_product_attention(*[(x @ weight).cumsum(1).tanh().view(1, 2, 16, 16)] * 3).sum(1)

    run, x, weight = compiled(program), torch.randn(16, 8, device="cuda"), torch.randn(8, 32, device="cuda")
    run(x, weight)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = run(x, weight)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, program(x, weight), rtol=1e-3, atol=1e-3)


@on_each_device
@pytest.mark.sweep
def test_more_than_two_to_the_31_elements(device):
    def program(x):
        return x.view(-1, 64).amax(1)[-3:], x.sum(), x.argmax(), x.view(2, -1).flip(0) + 1

    x = torch.zeros(2**31 + 128, dtype=torch.uint8, device=device)
    x[-2], x[5] = 7, 3
    peaks, total, place, moved = compiled(program, fallback=False)(x)
    assert (peaks.tolist(), int(total), int(place)) == ([0, 0, 7], 10, 2**31 + 126)
    assert (int(moved[0, -2]), int(moved[1, 5]), int(moved[1, -1])) == (8, 4, 1)


SCALES = [0.4, 0.625, 1.0625, 1.125, 1.75, 2.0, 2.0625]


@on_each_device
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear", "cubic"])
@pytest.mark.parametrize("sizes", [(2, 2, 7), (1, 2, 6, 5), (1, 2, 3, 130), (1, 2, 3, 4, 5)], ids=str)
def test_resizing_picks_eagers_pixels(sizes, mode, device):
    linear = ["linear", "bilinear", "trilinear"][len(sizes) - 3]
    mode = {"linear": linear, "cubic": "bicubic" if len(sizes) == 4 else "area"}.get(mode, mode)

    def resize(x):
        pairs = itertools.pairwise(SCALES)
        return [F.interpolate(x, scale_factor=(a, b, a)[: x.dim() - 2], mode=mode) for a, b in pairs]

    x = torch.randn(sizes, device=device, requires_grad=True)
    results = [
        (y := run(x), torch.autograd.grad([part.sum() for part in y], x))
        for run in (compiled(resize), resize)
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_resizing_follows_new_sizes():
    def resize(x):
        ranks = [(x[0], "linear"), (x, "bilinear"), (x, "bicubic"), (x[None], "trilinear")]
        modes = [(y, each) for y, mode in ranks for each in (mode, "nearest", "nearest-exact")]
        return torch.stack(
            [F.interpolate(y, scale_factor=2.0, mode=mode).square().mean() for y, mode in modes]
        )

    run = compiled(resize, dynamic=True)
    for side in (5, 8, 11):
        x = torch.randn(2, 3, side, side + 2, requires_grad=True)
        torch.testing.assert_close(
            *[(y := f(x), torch.autograd.grad(y.square().sum(), x)) for f in (run, resize)]
        )
    assert fatwood.stats().graphs == 2


@pytest.mark.parametrize("view", [lambda x: x[1], lambda x: x[..., 1]], ids=["offset", "gapped"])
def test_a_result_that_is_a_view_of_a_written_input(view):
    def program(x):
        x[1:].copy_(x[:-1] * 2)
        return x.flatten()[1:]

    run = compiled(program, dynamic=True)
    for size in (3, 5):
        ours = torch.randn(2, size, size + 4, 2)
        theirs = ours.clone()
        torch.testing.assert_close((run(view(ours)), ours), (program(view(theirs)), theirs))


OVERLAPPING = {
    "windows": lambda x: x.unfold(0, 3, 1),
    "repeats": lambda x: x.expand(2, -1),
    "strides": lambda x: x.as_strided((3, 3), (2, 1)),
}


@on_each_front_end
@pytest.mark.parametrize("name", OVERLAPPING)
def test_the_gradient_of_a_result_that_overlaps_itself(name, compile):
    def program(x):
        return OVERLAPPING[name](x.sin())

    run, x = compile(program), torch.randn(8, requires_grad=True)
    for _ in range(2):
        weights = torch.randn(program(x).shape)
        torch.testing.assert_close(
            torch.autograd.grad(run(x), x, weights), torch.autograd.grad(program(x), x, weights)
        )


@on_each_front_end
def test_two_results_in_one_memory_keep_their_own_gradients(compile):
    def program(x):
        first = x.sin()
        second = first.detach()
        second[::2] += first.clone().sum()
        return first, second

    def gradients(function):
        return [torch.autograd.grad(result.sum(), x, retain_graph=True) for result in function(x)]

    run, x = compile(program), torch.randn(5, requires_grad=True)
    for _ in range(2):
        torch.testing.assert_close(gradients(run), gradients(program))


with_fallback_on_each_front_end = pytest.mark.parametrize(
    "compile",
    [functools.partial(torch.compile, backend="fatwood"), fatwood.compile],
    ids=["backend", "capture"],
)


def with_its_bits(x):
    doubled = x * 2
    return doubled, doubled.view(torch.int32)


def with_its_sizes_swapped(x):
    half = x.chunk(2, 1)[1] * 2
    return half, half.reshape(-1, half.shape[0])


@pytest.mark.filterwarnings("ignore:Fatwood runs")
@with_fallback_on_each_front_end
@pytest.mark.parametrize("program", [with_its_bits, with_its_sizes_swapped])
def test_a_write_to_one_result_shows_in_its_view(program, compile):
    run = compile(program)
    for size in (5, 5, 7, 7, 12, 12):
        x = torch.randn(size, size)
        ours, theirs = run(x), program(x)
        for whole, _ in (ours, theirs):
            whole.add_(1)
        torch.testing.assert_close(ours, theirs)


@pytest.mark.filterwarnings("ignore:Fatwood runs")
@with_fallback_on_each_front_end
@pytest.mark.parametrize(
    "copy", [lambda x: x.transpose(0, 0).contiguous()[1:], torch.flatten], ids=["contiguous", "flatten"]
)
def test_a_copy_of_a_written_input_stays_a_copy(copy, compile):
    def program(x):
        x[x > 3] = 0
        return copy(x)

    run = compile(program)
    for _ in range(2):
        ours, theirs = torch.arange(12).view(4, 3)[::2], torch.arange(12).view(4, 3)[::2]
        results = run(ours).add_(1), program(theirs).add_(1)
        torch.testing.assert_close((results[0], ours), (results[1], theirs))


def picked(x):
    return x.flatten()[torch.arange(x.numel()).view(x.shape[::-1]).permute(2, 1, 0)]


def returns_both(made):
    return made, made.contiguous()


def adds_to_one(made):
    made.reshape(-1).add_(1)
    return (made * 2,)


def assigns_to_one(made):
    dense = made.contiguous()
    made[0] = 7
    return (dense * 2,)


@pytest.mark.filterwarnings("ignore:Fatwood runs")
@with_fallback_on_each_front_end
@pytest.mark.parametrize("use", [returns_both, adds_to_one, assigns_to_one])
@pytest.mark.parametrize(
    "make",
    [
        picked,
        lambda x: torch.nn.functional.pad(x, (1, 1), mode="reflect"),
        lambda x: torch.nn.functional.batch_norm(x, torch.zeros(3), torch.ones(3)),
        lambda x: torch.copysign(torch.ones(2, 1, 4), x),
    ],
    ids=["index", "pad", "batch_norm", "copysign"],
)
def test_eagers_strides_decide_between_a_view_and_a_copy(make, use, compile):
    def program(x):
        return use(make(x))

    run, x = compile(program), torch.randn(4, 3, 2).permute(2, 1, 0)
    for _ in range(3):
        ours, theirs = run(x), program(x)
        for results in (ours, theirs):
            results[0].add_(1)
        torch.testing.assert_close(ours, theirs)


def test_asking_eager_about_a_layout_leaves_no_trace():
    def program(x, count):
        count.add_(1)
        noisy = x + torch.rand_like(x)
        noisy.reshape(-1).mul_(2)
        return noisy

    run, x, count = compiled(program), torch.randn(3, 4).T, torch.zeros(2)
    results = []
    for _ in range(2):
        torch.manual_seed(0)
        results.append(run(x, count))
    torch.testing.assert_close(*results)
    assert count.tolist() == [2, 2]


def test_a_scatter_into_a_tensor_that_overlaps_itself():
    assert_matches_eager(
        lambda x: x.unfold(0, 2, 1).slice_scatter(x[1:, None] * 2, 1, 1) + 1,
        torch.randn(8),
        fallback=True,
        check_stride=False,
    )


def test_a_weight_that_is_overwritten_after_its_use_is_saved_as_a_copy():
    def program(weight, x):
        scale = weight.detach().tanh()
        weight.detach().fill_(2)
        return (x * scale).sum() + weight.sum()

    weight, x = torch.randn(2, 5).unbind()
    expected = weight.tanh()
    loss = compiled(program)(weight.clone().requires_grad_(), x.requires_grad_())
    torch.testing.assert_close(torch.autograd.grad(loss, x)[0], expected)


def test_a_float64_input_with_no_dimensions_is_not_a_python_float():
    def program(x, scale):
        x.mul_(scale)
        return []

    run, x = compiled(program), torch.tensor(2.0, dtype=torch.float64)
    for scale in (1.5, 2.5, -4.0):
        run(x, scale)
    assert x == -30


@on_each_device
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("width", [6, 20, 64])
def test_neighbours_that_swap_places(width, dtype, device):
    def program(x):
        even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
        swapped = torch.stack([odd, even], -1).flatten(-2)
        return (
            x.maximum(swapped),
            x[1:].minimum(swapped[:-1]),
            x.maximum(x[:, : width // 2].repeat_interleave(2, 1)),
        )

    assert_matches_eager(program, torch.randint(100, (9, width), device=device).to(dtype))


def test_slices_that_are_joined_again_are_a_new_tensor():
    def program(x):
        joined = torch.cat([x[:, :2], x[:, 2:]], 1)
        x.add_(1)
        return joined, torch.cat([x[:2], x[:3]]), torch.cat([x[:, :1], x[:, :-1]], 1)

    assert_matches_eager(program, torch.randn(5, 6))


@pytest.mark.filterwarnings("ignore:Fatwood runs this graph")
def test_a_written_tensor_and_its_view_may_cross_a_graph_break():
    def program(x):
        total = x.sum(0)
        view = total.flatten()[0]
        torch.compiler.disable(lambda: None)()
        total.masked_fill_(view.clone() > 0, 2)
        return total + view

    assert compiled(program)(torch.ones(3)) == 4
