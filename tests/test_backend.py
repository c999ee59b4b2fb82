"""The backend's own promises: totals, options, fallbacks, sizes that change, and training."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import fatwood
from support import assert_matches_eager, compiled, on_each_device, relative_error
from workloads import import_geometric


def test_the_totals_count_and_reset():
    run = compiled(lambda x: (x + 1).softmax(1) * 2)
    for _ in range(3):
        run(torch.randn(4, 9))
    stats = fatwood.stats()
    assert (stats.graphs, stats.runs, stats.kernels, stats.fallbacks) == (1, 3, 1, {})
    assert stats.compile_seconds > 0
    fatwood.reset()
    assert fatwood.stats() == fatwood.Stats()
    run(torch.randn(4, 9))
    assert fatwood.stats().graphs == 1


def test_a_layer_norm_with_its_neighbours_is_one_kernel():
    assert_matches_eager(
        lambda x, y, w: F.gelu(F.layer_norm(x + y, (40,), w[0], w[1])), *torch.randn(3, 7, 40)
    )
    assert fatwood.stats().kernels == 1


def exponential(x):
    return torch.matrix_exp(x / 8).abs() + 1


@on_each_device
def test_an_operator_without_a_lowering_is_a_counted_step_of_one_plan(device):
    assert_matches_eager(exponential, torch.randn(3, 4, 4, device=device), fallback=True)
    stats = fatwood.stats()
    assert (stats.graphs, stats.runs, stats.fallbacks["aten.linalg_matrix_exp.default"]) == (1, 1, 1)


def test_without_fallback_the_error_names_the_operator_and_the_line():
    line = exponential.__code__.co_firstlineno + 1
    with pytest.raises(
        RuntimeError, match=rf"aten.linalg_matrix_exp.*test_backend.py:{line}: return torch.mat"
    ):
        compiled(exponential, fallback=False)(torch.randn(4, 4))


@pytest.mark.parametrize("fallback", [True, False])
def test_atens_quicker_kernel_is_used_only_where_fallback_is_allowed(fallback):
    assert_matches_eager(
        F.conv_transpose2d, torch.randn(2, 4, 8, 8), torch.randn(4, 3, 3, 3), fallback=fallback
    )
    assert fatwood.stats().fallbacks == {}
    assert bool(fatwood.stats().library_calls) == fallback


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_every_mode_is_accepted(mode):
    assert torch.compile(torch.neg, backend="fatwood", mode=mode)(torch.ones(2)).tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("options", "message"), [({"speed": True}, "no option 'speed'"), ({"fallback": "no"}, "True or False")]
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(RuntimeError, match=message):
        compiled(lambda x: x + 1, **options)(torch.ones(2))


WITHOUT_AN_ENCODER = """
import warnings, torch, fatwood
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    x = torch.randn(5, requires_grad=True)
    torch.compile(lambda x: x.sin(), backend="fatwood")(x).sum().backward()
    torch.testing.assert_close(x.grad, x.cos())
    torch.testing.assert_close(torch.compile(lambda x: x.exp(), backend="fatwood")(x.detach()), x.exp())
assert len([w for w in caught if "no encoder" in str(w.message)]) == 1
assert fatwood.stats().fallbacks["aten.exp.default"] == 1 and fatwood.stats().kernels == 0
"""


def test_a_host_without_an_encoder_runs_through_aten_and_says_so_once():
    subprocess.run(
        [sys.executable, "-c", WITHOUT_AN_ENCODER], env=os.environ | {"FATWOOD_CPU_ISA": "none"}, check=True
    )


@on_each_device
def test_graph_sage_trains_like_eager_and_new_counts_compile_nothing(device):
    model = import_geometric().nn.GraphSAGE(10, 24, num_layers=3, out_channels=7).to(device)
    twin, run = copy.deepcopy(model), compiled(model, fallback=False)
    totals = []
    for nodes, edges in [(50, 400), (61, 333), (97, 1001), (33, 64), (500, 9000)]:
        batch = torch.randn(nodes, 10, device=device), torch.randint(0, nodes, (2, edges), device=device)
        for module, call in ((model, run), (twin, twin)):
            module.zero_grad()
            call(*batch).square().mean().backward()
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            assert relative_error(ours.grad, theirs.grad) < 1e-5
        totals.append((fatwood.stats().graphs, fatwood.stats().compile_seconds))
    assert len(set(totals[1:])) == 1


def test_the_backward_half_recomputes_instead_of_saving_a_tensor_for_each_edge():
    def gather_and_scatter(x, source, target):
        return torch.zeros_like(x).index_add(0, target, x[source].sin())

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        compiled(gather_and_scatter)(torch.randn(20, 64, requires_grad=True), *torch.randint(0, 20, (2, 500)))
    assert saved and max(saved) <= 20 * 64


def test_backward_may_run_twice_and_a_result_may_be_written_to_first():
    x = torch.randn(6, 5, requires_grad=True)
    y = compiled(lambda x: (x @ x.T + 1)[:, ::2])(x)
    y += 1
    gradients = [torch.autograd.grad(y.sum(), x, retain_graph=True)[0] for _ in range(2)]
    torch.testing.assert_close(gradients, [torch.autograd.grad((x @ x.T)[:, ::2].sum(), x)[0]] * 2)


def test_a_hook_may_change_the_strides_of_what_is_saved():
    whole = torch.randn(6, 10, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.mT.contiguous() if t.dim() > 1 else t, lambda t: t.mT if t.dim() > 1 else t
    ):
        y = compiled(lambda x: (x @ x.T).sin() @ x)(whole[:, ::2])
    x = whole[:, ::2]
    torch.testing.assert_close(
        *[torch.autograd.grad(z.sum(), whole) for z in (y, (x @ x.T).sin() @ x)], rtol=1e-4, atol=1e-4
    )


@on_each_device
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_an_optimizer_step_fuses(kind, device):
    def train(wrap):
        torch.manual_seed(0)
        weights = [torch.randn(8, 5, device=device, requires_grad=True) for _ in range(3)]
        optimizer = kind(weights, lr=0.1, weight_decay=0.01, foreach=True)
        step = wrap(optimizer.step)
        for _ in range(3):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            step()
        return weights

    torch.testing.assert_close(train(lambda step: compiled(step, fallback=False)), train(lambda step: step))
    assert 0 < fatwood.stats().kernels <= 6
