"""The norm bounds by hand, against measured complexities, and what they refuse."""

import math

import pytest
import torch
from torch import nn

from rjm_fast.theory import (
    convolutional_rademacher_bound,
    dense_rademacher_bound,
    rademacher_complexity,
)


def linear(*sizes):
    return nn.Linear(*sizes, bias=False)


def conv(*sizes, dims=2, **options):
    return getattr(nn, f"Conv{dims}d")(*sizes, bias=False, **options)


def weighted(layer, weight):
    with torch.no_grad():
        layer.weight.copy_(torch.as_tensor(weight))
    return layer


def test_dense_by_hand():
    first, second = weighted(linear(2, 2), [[1, 2], [-2, 4]]), weighted(linear(2, 1), [[0, -3]])
    network = nn.Sequential(nn.Flatten(), first, nn.ReLU(), second, nn.ReLU())
    inputs = torch.tensor([[5.0, 12], [1, 0], [0, 1], [0, 0]]).reshape(4, 1, 2)
    expected = 2**2.5 * (5 * 3) * 13 / 2
    assert dense_rademacher_bound(network, inputs) == pytest.approx(expected)
    assert convolutional_rademacher_bound(network, inputs) == pytest.approx(expected)


@pytest.mark.parametrize(("dims", "size", "positions"), [(1, 3, 2), (2, 9, 4), (3, 27, 8)])
def test_convolution_by_hand(dims, size, positions):
    network = nn.Sequential(weighted(conv(1, 4, 3, stride=2, dims=dims), 1), nn.ReLU())
    inputs = torch.ones(9, 1, *[5] * dims)
    kernel_norm, input_norm = math.sqrt(4 * size), math.sqrt(5**dims)
    expected = 2**1.5 * kernel_norm * math.sqrt(size * positions) * input_norm / 3
    assert convolutional_rademacher_bound(network, inputs) == pytest.approx(expected)
    assert convolutional_rademacher_bound(network.append(nn.Flatten()), inputs) == pytest.approx(
        expected
    )


def test_pools_and_dense_layers_count_as_the_convolutions_they_equal():
    first, second, dense = conv(1, 3, 5), conv(3, 4, 5), linear(64, 6)
    pooled = nn.Sequential(
        *(first, nn.ReLU(), nn.AvgPool2d(2), second, nn.ReLU(), nn.AvgPool2d(2)),
        *(nn.Flatten(), dense, nn.ReLU()),
    )

    def unpool(kernel):
        return kernel.repeat_interleave(2, 2).repeat_interleave(2, 3) / 4

    folded = nn.Sequential(
        *(first, nn.ReLU(), weighted(conv(3, 4, 10, stride=2), unpool(second.weight)), nn.ReLU()),
        *(weighted(conv(4, 6, 8), unpool(dense.weight.reshape(6, 4, 4, 4))), nn.ReLU()),
    )
    inputs = torch.rand(5, 1, 28, 28)
    assert torch.allclose(pooled(inputs), folded(inputs).flatten(1), rtol=1e-6, atol=1e-6)
    assert convolutional_rademacher_bound(pooled, inputs) == pytest.approx(
        convolutional_rademacher_bound(folded, inputs)
    )


def test_nested_and_repeated_layers_count_each_time():
    block = nn.Sequential(weighted(linear(1, 1), 3), nn.ReLU())
    bound = dense_rademacher_bound(nn.Sequential(block, block), torch.ones(1, 1))
    assert bound == pytest.approx(2**2.5 * 9)


def test_aligned_dense_weights_reach_the_bound_but_for_its_power_of_two():
    sample, hidden = torch.randn(1, 5), torch.rand(4, 1)
    network = nn.Sequential(
        *(weighted(linear(5, 4), hidden @ sample), nn.ReLU()),
        *(weighted(linear(4, 3), torch.rand(3, 1) @ hidden.T), nn.ReLU()),
    )
    measured = rademacher_complexity(network(sample), draws=1)
    assert dense_rademacher_bound(network, sample) == pytest.approx(2**2.5 * measured)


def test_aligned_kernels_need_the_factor_for_their_size():
    # Away from the ends, each layer multiplies a constant signal by 9, which is sqrt(a) * |K|.
    network = nn.Sequential(weighted(conv(1, 1, 9, dims=1), 1), nn.ReLU()) * 2
    sample, positions = torch.ones(1, 1, 1016), 1000
    measured = rademacher_complexity(network(sample), draws=1)
    core = convolutional_rademacher_bound(network, sample) / (2**2.5 * math.sqrt(positions))
    assert 0.99 * core < measured < core


def largest_correlation(network, inputs, signs):
    """Search the networks with the same norms for the one that best fits these signs."""
    weights = list(network.parameters())
    norms = [weight.norm().item() for weight in weights]
    best = 0.0
    for _ in range(10):
        correlation = (signs @ network(inputs).flatten(1)).norm() / len(inputs)
        best = max(best, correlation.item())
        gradients = torch.autograd.grad(correlation, weights)
        with torch.no_grad():
            for weight, gradient, norm in zip(weights, gradients, norms, strict=True):
                weight += norm * gradient / (gradient.norm() + 1e-30)
                weight *= norm / weight.norm()
    return best


@pytest.mark.parametrize(
    ("make_layers", "shape", "positions"),
    [
        (lambda: [linear(6, 8), nn.ReLU(), linear(8, 4), nn.ReLU()], (6,), 1),
        (lambda: [conv(2, 4, 2, padding=1, dilation=2, groups=2), nn.ReLU()], (2, 3, 3), 9),
        (
            lambda: [conv(1, 4, 2), nn.AvgPool2d((2, 1)), nn.ReLU(), nn.Flatten(), linear(4, 3)],
            (1, 3, 2),
            1,
        ),
    ],
    ids=["dense", "padded, dilated and grouped", "pooled"],
)
def test_weights_fitted_to_each_sign_vector_stay_below_the_bound(make_layers, shape, positions):
    network, inputs = nn.Sequential(*make_layers()), torch.randn(4, *shape)
    bound = convolutional_rademacher_bound(network, inputs)
    fixed = rademacher_complexity(network(inputs))
    all_signs = torch.cartesian_prod(*[torch.tensor([-1.0, 1])] * 4)
    fitted = sum(largest_correlation(network, inputs, signs) for signs in all_signs) / 16
    # The argument in the docs gives a smaller constant than the paper's: hold the bound to that.
    depth = len(list(network.parameters()))
    assert 1.5 * fixed < fitted < bound / math.sqrt(2 ** (depth + 1) * positions)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_any_dtype_and_inputs_are_left_alone(dtype):
    network = nn.Sequential(nn.ReLU(inplace=True), weighted(linear(1, 1), 256)).to(dtype)
    inputs = torch.full((1, 1), -512.0, dtype=dtype)
    assert dense_rademacher_bound(network, inputs) == pytest.approx(2**1.5 * 2**17)
    assert inputs.item() == -512


class Doubled(nn.ReLU):
    def forward(self, input):
        return 2 * input


class Residual(nn.Sequential):
    def forward(self, input):
        return input + super().forward(input)


def hooked(layer):
    layer.register_forward_hook(lambda module, input, output: 2 * output)
    return layer


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.MaxPool2d(2), "is not covered"),
        (nn.BatchNorm2d(2), "is not covered"),
        (nn.GELU(), "is not covered"),
        (nn.Dropout(), "is not covered"),
        (Doubled(), "is not covered"),
        (Residual(nn.ReLU()), "is not covered"),
        (hooked(nn.ReLU()), "has a forward hook"),
        (hooked(nn.Sequential(nn.ReLU())), "has a forward hook"),
        (nn.Conv2d(2, 2, 1), "has a bias"),
        (conv(2, 2, 3, padding=1, padding_mode="replicate"), "must have padding_mode='zeros'"),
        (nn.AvgPool2d(2, stride=1), "must average whole, disjoint"),
        (nn.AvgPool2d(2, padding=(0, 1)), "must average whole, disjoint"),
        (nn.AvgPool2d(3, ceil_mode=True), "must average whole, disjoint"),
        (nn.AvgPool2d(2, divisor_override=1), "must average whole, disjoint"),
        (nn.Flatten(0), "must flatten each whole sample"),
        (nn.Flatten(1, 2), "must flatten each whole sample"),
        (linear(4, 4), "needs samples that are vectors"),
        (conv(1, 1, 1, dims=3), "needs samples with channels and 3 more dims"),
        (conv(3, 2, 1), r"cannot take samples of shape \(2, 4, 4\)"),
        (weighted(conv(2, 2, 1), math.nan), "must be finite"),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else "",
)
def test_a_layer_is_refused_by_name_and_position(layer, message):
    network = nn.Sequential(conv(1, 2, 1), nn.Sequential(nn.ReLU(), layer))
    name = rf"network\[1\]\[1\] \({type(layer).__name__}\) "
    with pytest.raises(ValueError, match=name + message):
        convolutional_rademacher_bound(network, torch.ones(3, 1, 4, 4))


@pytest.mark.parametrize(
    ("network", "error", "message"),
    [
        (nn.Sequential(conv(1, 1, 1)), ValueError, r"network\[0\] \(Conv2d\) is not covered"),
        (nn.Sequential(nn.Flatten(), nn.Linear(4, 1)), ValueError, r"\[1\] \(Linear\) has a bias"),
        (nn.Sequential(nn.ReLU()), ValueError, "must have a layer with weights"),
        (linear(2, 1), TypeError, "network must be an nn.Sequential"),
        (Residual(linear(2, 2)), TypeError, "does not override forward"),
    ],
)
def test_dense_bound_refuses(network, error, message):
    with pytest.raises(error, match=message):
        dense_rademacher_bound(network, torch.ones(3, 1, 2, 2))


def test_inputs_are_checked():
    with pytest.raises(ValueError, match="inputs must be finite"):
        dense_rademacher_bound(nn.Sequential(linear(1, 1)), torch.tensor([[math.nan]]))
