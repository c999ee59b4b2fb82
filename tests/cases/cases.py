"""Programs whose compiled form must behave like the uncompiled one."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
EXACT = {"rtol": 0, "atol": 0}


def clones(*tensors):
    return [t.detach().clone().requires_grad_(t.requires_grad) for t in tensors]


def twins(build):
    """Two modules with the same seeded weights."""
    modules = []
    for _ in range(2):
        torch.manual_seed(0)
        modules.append(build())
    return modules


def case_backup_taken_before_input_is_mutated(compile):
    """An input copied into another and then updated leaves its old values in the copy."""

    def step(weights, backup, update):
        backup[:] = weights[:]
        weights.sub_(update, alpha=0.5)
        return weights.abs().sum()

    torch.manual_seed(0)
    inputs = torch.randn(5, 7), torch.zeros(5, 7), torch.randn(5, 7)
    actual, expected = clones(*inputs), clones(*inputs)
    compiled = compile(step)
    for _ in range(2):
        assert_close(compiled(*actual), step(*expected), **CLOSE)
        assert_close(actual, expected, **CLOSE)


def case_channels_last_survives_border_padding(compile):
    """Padding a channels-last image returns the same strides as the uncompiled call."""

    def add_border(image):
        image = image * 2 - 1
        return [F.pad(image, (2, 2, 1, 1), mode=mode) for mode in ("constant", "replicate", "reflect")]

    torch.manual_seed(0)
    image = torch.rand(2, 6, 7, 9).contiguous(memory_format=torch.channels_last)
    actual = compile(add_border)(image.clone())
    assert_close(actual, add_border(image.clone()), check_stride=True, **CLOSE)


def case_views_at_different_storage_offsets(compile):
    """Each view of a larger tensor is read and written at its own storage offset."""

    def blend(window, fresh):
        window.mul_(0.75).add_(fresh, alpha=0.25)
        return window[1:] - window[:-1]

    torch.manual_seed(0)
    history, fresh = torch.randn(4, 3, 11), torch.randn(4, 9)
    actual, expected = history.clone(), history.clone()
    compiled = compile(blend)
    for slot, start in [(0, 0), (2, 1), (1, 2)]:
        index = (slice(None), slot, slice(start, start + 9))
        assert_close(compiled(actual[index], fresh), blend(expected[index], fresh), **CLOSE)
        assert_close(actual, expected, **CLOSE)


def case_batch_with_no_rows(compile):
    """A batch with no rows gives empty per-row results, a zero sum and a NaN mean."""

    def summarize(boxes, weight):
        scores = (boxes @ weight).softmax(dim=1)
        labels = scores.argmax(dim=1).view(boxes.shape[0], 1).expand(-1, 2)
        return labels.reshape(-1), scores.sum(dim=0), scores.mean(dim=0)

    torch.manual_seed(0)
    weight = torch.randn(4, 5)
    compiled = compile(summarize)
    for rows in (0, 6, 0):
        boxes = torch.randn(rows, 4)
        assert_close(compiled(boxes.clone(), weight), summarize(boxes, weight), equal_nan=True, **CLOSE)


def case_scatter_into_single_group_then_read_back(compile):
    """Totals scattered into a size-1 dimension are complete before they are read back."""

    def center(points, group):
        totals = points.new_zeros(1, 3).index_add_(0, group, points)
        counts = points.new_zeros(1).scatter_add_(0, group, torch.ones_like(points[:, 0]))
        return points - totals[group] / counts[group, None]

    torch.manual_seed(0)
    inputs = torch.randn(21, 3) + 4, torch.zeros(21, dtype=torch.int64)
    assert_close(compile(center)(*clones(*inputs)), center(*clones(*inputs)), **CLOSE)


def case_nan_propagates_through_clamp_and_max(compile):
    """A NaN in either operand survives clamp, minimum, maximum and max, and argmax points at it."""

    def limits(values, floor):
        return (
            values.clamp(-0.5, 0.5),
            values.clamp(min=floor),
            torch.maximum(values, floor),
            torch.minimum(floor, values),
            values.amax(dim=1),
            values.argmax(dim=1),
            values.argmin(dim=1),
        )

    torch.manual_seed(0)
    values, floor = torch.randn(4, 37), torch.randn(4, 37)
    values[0, 0] = values[1, 17] = values[2, 36] = torch.nan
    floor[1, 3] = floor[3, 35] = torch.nan
    values[3, 5], values[3, 9] = torch.inf, -torch.inf
    actual = compile(limits)(*clones(values, floor))
    assert_close(actual, limits(*clones(values, floor)), equal_nan=True, **EXACT)


def case_fully_masked_attention_rows_are_zero(compile):
    """Scaled dot product attention returns zeros for a query that may attend to no key."""

    def attend(query, key, value, is_token):
        causal = torch.ones(6, 6, dtype=torch.bool).tril()
        mask = causal & is_token[:, None, None, :]
        return F.scaled_dot_product_attention(query, key, value, attn_mask=mask)

    torch.manual_seed(0)
    is_token = torch.arange(6) >= torch.tensor([[0], [2], [6]])
    inputs = *torch.randn(3, 3, 2, 6, 8), is_token
    actual = compile(attend)(*clones(*inputs))
    assert_close(actual, attend(*clones(*inputs)), **CLOSE)
    assert_close(actual[2], torch.zeros(2, 6, 8), **EXACT)


def case_integer_division_of_large_and_negative_values(compile):
    """Integer floor division, truncation, remainder and fmod are exact for any sign and size."""

    def divide(keys, divisor):
        return (
            keys % 1009,
            keys // 1009,
            keys % divisor,
            keys // divisor,
            keys.fmod(divisor),
            keys.div(divisor, rounding_mode="trunc"),
        )

    torch.manual_seed(0)
    keys = torch.cat([torch.randint(-(2**62), 2**62, (20,)), torch.arange(-9, 10)])
    divisor = torch.tensor([[3], [-3], [65537], [-(2**40) - 1]])
    assert_close(compile(divide)(*clones(keys, divisor)), divide(*clones(keys, divisor)), **EXACT)


def case_mixed_operands_promote_to_the_same_dtype(compile):
    """Operations on mixed dtypes return the dtype that type promotion prescribes."""

    def mix(half, single, count, gain):
        return (
            half * gain,
            count * 0.5,
            count / (count + 1),
            torch.cat([count, half]),
            torch.where(count > 2, half, single),
            torch.ldexp(half, single.round()),
            (count > 2).sum(),
        )

    torch.manual_seed(0)
    count = torch.randint(0, 6, (12,), dtype=torch.int32)
    inputs = torch.randn(12).half(), torch.randn(12), count, torch.tensor(1.5, dtype=torch.float64)
    assert_close(compile(mix)(*clones(*inputs)), mix(*clones(*inputs)), rtol=2e-3, atol=1e-4)


def case_explicit_bfloat16_cast_rounds(compile):
    """An explicit cast to bfloat16 rounds the value even when it is widened straight back."""

    def split_precision(weights):
        coarse = weights.bfloat16().float()
        return coarse, weights - coarse

    torch.manual_seed(0)
    weights = torch.randn(5, 19) * 100
    assert_close(compile(split_precision)(weights.clone()), split_precision(weights.clone()), **EXACT)


def case_batch_statistics_with_large_mean(compile):
    """Batch norm in training stays accurate when the mean is far larger than the spread."""
    model, reference = twins(lambda: nn.BatchNorm1d(3, momentum=1.0))
    readings = torch.randn(16, 3, 20) + torch.tensor([[2000.0], [-3000.0], [1500.0]])
    with torch.no_grad():
        assert_close(compile(model)(readings.clone()), reference(readings.clone()), rtol=0, atol=2e-2)
    assert_close(model.running_var, reference.running_var, rtol=1e-2, atol=0)
    assert_close(model.running_mean, reference.running_mean, **CLOSE)


def case_long_float32_mean_does_not_drift(compile):
    """The float32 mean of sixteen million similar values is right to half a percent."""

    def average(row):
        return row.expand(4096, -1).mean()

    torch.manual_seed(0)
    row = 0.1 + 1e-4 * torch.rand(4096)
    assert_close(compile(average)(row.clone()), average(row.clone()), rtol=5e-3, atol=0)


def case_repeated_indices_all_accumulate(compile):
    """Accumulating writes count every repeat, including a negative index for the same cell."""

    def splat(grid, rows, cols, mass):
        grid.index_put_((rows, cols), mass, accumulate=True)
        return torch.zeros(4).scatter_add(0, rows % 4, mass)

    torch.manual_seed(0)
    inputs = torch.randn(4, 5), torch.randint(-4, 4, (70,)), torch.randint(-5, 5, (70,)), torch.rand(70)
    actual, expected = clones(*inputs), clones(*inputs)
    assert_close(compile(splat)(*actual), splat(*expected), **CLOSE)
    assert_close(actual, expected, **CLOSE)


def case_embedding_rejects_ids_outside_the_table(compile):
    """An id below zero or past the last row raises IndexError or RuntimeError."""

    def embed(ids, table):
        return F.embedding(ids, table).mean(dim=1)

    torch.manual_seed(0)
    ids, table = torch.randint(0, 10, (3, 4)), torch.randn(10, 6)
    compiled = compile(embed)
    assert_close(compiled(ids.clone(), table), embed(ids.clone(), table), **CLOSE)
    for bad_id in (10, -1):
        ids[1, 2] = bad_id
        for run in (embed, compiled):
            try:
                run(ids.clone(), table)
            except (IndexError, RuntimeError):
                continue
            raise AssertionError(f"id {bad_id} was accepted")


def case_negative_padding_crops(compile):
    """Negative padding crops, both ahead of a matrix product and mixed with positive padding."""

    def fit(image, kernel, mean, variance, weight, bias):
        hidden = F.batch_norm(F.conv2d(image, kernel), mean, variance).flatten(1)
        cropped = F.pad(hidden, (0, weight.shape[1] - hidden.shape[1]))
        return F.linear(cropped, weight, bias), F.pad(image, (-3, 2, 1, -2), value=7.0)

    torch.manual_seed(0)
    statistics = torch.randn(20), torch.rand(20) + 1
    inputs = (
        torch.randn(4, 1, 6, 5),
        torch.randn(20, 1, 3, 3),
        *statistics,
        torch.randn(5, 35),
        torch.randn(5),
    )
    assert_close(compile(fit)(*clones(*inputs)), fit(*clones(*inputs)), **CLOSE)


def case_ceil_mode_average_ignores_the_overhang(compile):
    """With ceil_mode, the part of a window beyond the padded edge is left out of the divisor."""

    def pool(image):
        return (
            F.avg_pool2d(image, (3, 4), ceil_mode=True),
            F.avg_pool2d(image, 3, stride=2, padding=1, ceil_mode=True),
            F.avg_pool2d(image, 3, stride=2, padding=1, ceil_mode=True, count_include_pad=False),
        )

    torch.manual_seed(0)
    image = torch.rand(2, 3, 8, 10) + 1
    assert_close(compile(pool)(image.clone()), pool(image.clone()), **CLOSE)


def case_nearest_resize_with_fractional_scale(compile):
    """Nearest resizing picks the same pixels, also when a fractional scale keeps a size unchanged."""

    def resize(image):
        return [F.interpolate(image, scale_factor=scale) for scale in (1.75, (0.625, 2.5), (1.125, 1.75))]

    torch.manual_seed(0)
    image = torch.randn(2, 2, 6, 5)
    assert_close(compile(resize)(image.clone()), resize(image.clone()), **EXACT)


def case_conv_batch_norm_follows_new_statistics(compile):
    """Evaluating a convolution and batch norm uses the statistics left by the latest training."""
    model, reference = twins(
        lambda: nn.Sequential(nn.Conv2d(2, 5, 3), nn.BatchNorm2d(5, momentum=0.5), nn.ReLU())
    )
    images = torch.randn(3, 2, 7, 7)
    compiled = compile(model)
    with torch.no_grad():
        for epoch in range(3):
            model.eval()
            reference.eval()
            assert_close(compiled(images.clone()), reference(images.clone()), **CLOSE)
            batch = torch.randn(3, 2, 7, 7) * (epoch + 2) + 1
            model.train()(batch)
            reference.train()(batch)


def case_weights_replaced_after_compiling(compile):
    """Weights changed by load_state_dict or through .data take effect on the next call."""

    def build():
        return nn.Sequential(nn.Linear(6, 9), nn.LayerNorm(9), nn.GELU(), nn.Linear(9, 4)).eval()

    def load(module):
        module.load_state_dict({name: 0.3 - value for name, value in module.state_dict().items()})

    def assign(module):
        module.load_state_dict(
            {name: value.flip(0) for name, value in module.state_dict().items()}, assign=True
        )

    def write_data(module):
        module[0].weight.data[:4].neg_()

    def rebind_data(module):
        module[3].weight.data = module[3].weight.data * 2

    model, reference = twins(build)
    features = torch.randn(3, 6)
    compiled = compile(model)
    with torch.no_grad():
        assert_close(compiled(features.clone()), reference(features.clone()), **CLOSE)
        for change in (load, assign, write_data, rebind_data):
            change(model)
            change(reference)
            assert_close(compiled(features.clone()), reference(features.clone()), **CLOSE)


def case_earlier_outputs_survive_later_calls(compile):
    """Results kept from earlier calls are unchanged by later calls."""

    def encode(batch, weight):
        hidden = (batch @ weight).relu()
        return hidden.t(), hidden.sum(dim=1), torch.zeros(3)

    torch.manual_seed(0)
    weight, batches = torch.randn(8, 5), torch.randn(4, 3, 8)
    compiled = compile(encode)
    actual, expected = [], []
    for batch in batches:
        for run, kept in ((compiled, actual), (encode, expected)):
            hidden, total, tally = run(batch.clone(), weight)
            kept.append((hidden.detach(), total.detach(), tally.add_(batch[:, 0])))
    assert_close(actual, expected, **CLOSE)


def case_sequence_length_changes_between_calls(compile):
    """Masks, positions and divisors built from the sequence length follow each new length."""

    def mix(tokens):
        length = tokens.shape[1]
        position = torch.arange(length, device=tokens.device)
        scores = tokens @ tokens.mT / length**0.5
        scores = scores.masked_fill(position[:, None] < position, -torch.inf)
        mixed = scores.softmax(dim=-1) @ tokens
        return mixed[:, length // 2 :], mixed.sum(dim=1) / length

    torch.manual_seed(0)
    compiled = compile(mix)
    for batch, length in [(2, 8), (2, 13), (3, 33), (3, 1), (4, 4), (2, 8)]:
        tokens = torch.randn(batch, length, 4)
        assert_close(compiled(tokens.clone()), mix(tokens.clone()), **CLOSE)


def case_dropout_masks_are_independent(compile):
    """Dropout masks are independent between neighbours, between two uses and between calls."""

    def drop_twice(frames):
        frames = frames.permute(2, 0, 1).contiguous()
        return F.dropout(frames, 0.25), F.dropout(frames, 0.25)

    def rates(run, frames):
        first, second = run(frames.clone())
        later, _ = run(frames.clone())
        kept = first != 0
        assert_close(first, kept * frames.permute(2, 0, 1) / 0.75, **CLOSE)
        others = [second != 0, later != 0] + [kept.roll(1, dim) for dim in range(3)]
        return torch.stack([kept] + [kept == other for other in others]).float().mean(dim=(1, 2, 3))

    torch.manual_seed(0)
    frames = torch.rand(16, 32, 32) + 1
    assert_close(rates(compile(drop_twice), frames), rates(drop_twice, frames), rtol=0, atol=0.04)


def case_gradient_skips_overwritten_elements(compile):
    """Overwritten elements get zero gradient and all the others keep theirs."""

    def score(table, patch, diagonal):
        patched = table.slice_scatter(patch, dim=0, start=1, end=6, step=2)
        return patched.sum(dim=0).square().sum() + table.diagonal_scatter(diagonal, 1).sum()

    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(7, 6), (3, 6), (5,)]]
    actual, expected = clones(*inputs), clones(*inputs)
    actual_grads = torch.autograd.grad(compile(score)(*actual), actual)
    assert_close(actual_grads, torch.autograd.grad(score(*expected), expected), **CLOSE)


def case_autocast_around_the_call(compile):
    """Each call follows the caller's autocast state, which also admits mixed input dtypes."""

    def project(features, weight, bias):
        hidden = F.linear(features, weight, bias)
        return hidden, hidden + bias

    torch.manual_seed(0)
    features, weight, bias = torch.randn(5, 16), torch.randn(7, 16) / 4, torch.randn(7)
    compiled = compile(project)
    for enabled, dtype in [(True, torch.bfloat16), (True, torch.float32), (False, torch.float32)]:
        inputs = features.to(dtype), weight, bias
        tolerance = {"rtol": 3e-2, "atol": 3e-2} if enabled else CLOSE
        with torch.autocast(features.device.type, dtype=torch.bfloat16, enabled=enabled):
            assert_close(compiled(*clones(*inputs)), project(*clones(*inputs)), **tolerance)
