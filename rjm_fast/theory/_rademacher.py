"""Rademacher complexity: the bounds of Sokolić, Giryes, Sapiro and Rodrigues, and an estimate."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from .._base.checks import describe
from ._arguments import as_sample_rows, check_count
from ._network import CONVOLUTIONAL_LAYERS, DENSE_LAYERS, read_network

_ELEMENTS_AT_ONCE = 2**21


def dense_rademacher_bound(network: nn.Sequential, inputs: Tensor) -> float:
    """Bound the Rademacher complexity of a dense ReLU network (Sokolić et al., Theorem 1).

    The bound is `2**(L + 1/2) * prod_l |W_l|_F * max_i |x_i| / sqrt(m)` for `L` weight matrices.
    It bounds `E sup_f |sum_i xi_i f(x_i)| / m`, where the signs `xi` are random, `|.|` is the
    Euclidean norm, and `f` ranges over the networks of this architecture whose product of norms
    is at most this one's. So it also bounds what `rademacher_complexity(network(inputs))`
    estimates, which is the same without the supremum.

    Args:
        network: `Linear` layers without bias, `ReLU` and `Flatten`.
        inputs: The `m` training inputs, `(m, ...)`.

    Returns:
        The bound.

    Raises:
        ValueError: For any other layer, which it names.
    """
    return _norm_bound(network, inputs, DENSE_LAYERS)


def convolutional_rademacher_bound(network: nn.Sequential, inputs: Tensor) -> float:
    """Bound the Rademacher complexity of a convolutional ReLU network (Sokolić et al., Theorem 2).

    The bound is `2**(L + 1/2) * prod_l (sqrt(a_l) * |K_l|_F) * sqrt(P) * max_i |x_i| / sqrt(m)`
    for `L` kernels that cover `a_l` positions each, and an output with `P` positions. A `Linear`
    layer counts as a kernel that covers the whole feature map before it. The bounded quantity is
    that of `dense_rademacher_bound`.

    Args:
        network: `Conv1d` to `Conv3d` and `Linear` layers without bias, `ReLU`, `Flatten`, and
            `AvgPool1d` to `AvgPool3d` over whole, disjoint windows.
        inputs: The `m` training inputs, `(m, channels, ...)`.

    Returns:
        The bound.

    Raises:
        ValueError: For any other layer, which it names.
    """
    return _norm_bound(network, inputs, CONVOLUTIONAL_LAYERS)


def _norm_bound(
    network: nn.Sequential, inputs: Tensor, covered: tuple[type[nn.Module], ...]
) -> float:
    """Theorem 2, of which Theorem 1 is the case with one position in every layer."""
    rows = as_sample_rows("inputs", inputs)
    kernels, output_positions = read_network(network, inputs.shape[1:], covered)
    layers = math.prod(2 * math.sqrt(kernel.size) * kernel.norm for kernel in kernels)
    return layers * math.sqrt(2 * output_positions / len(rows)) * float(rows.norm(dim=1).max())


def rademacher_complexity(
    features: Tensor, *, draws: int = 1000, generator: torch.Generator | None = None
) -> float:
    """Estimate `E |sum_i xi_i f(x_i)| / m` over random signs `xi`, with the Euclidean norm.

    This is the empirical Rademacher complexity of the linear classifiers of norm 1 on fixed
    features. The estimate is unbiased, with a relative standard error of at most `1 / sqrt(draws)`.

    Args:
        features: `f(x_i)` for `m` samples, `(m, ...)`.
        draws: How many sign vectors to average over.
        generator: The source of the signs; by default torch's global CPU generator.

    Returns:
        The mean over the draws.
    """
    rows = as_sample_rows("features", features)
    draws = check_count("draws", draws)
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator or None, got {describe(generator)}")
    device = "cpu" if generator is None else generator.device
    at_once = max(1, _ELEMENTS_AT_ONCE // max(rows.shape))
    total = 0.0
    for done in range(0, draws, at_once):
        shape = (min(at_once, draws - done), len(rows))
        bits = torch.randint(2, shape, generator=generator, device=device, dtype=torch.int8)
        total += float(((2 * bits - 1).to(rows) @ rows).norm(dim=1).sum())
    return total / (draws * len(rows))
