"""The sampled gradient from its definition, in NumPy. It shares no code with the package."""

import numpy as np
import torch


def sampled(grad, draws, points):
    """Return the dense float64 estimate of a gradient of (rows, C), for these draws."""
    estimate = np.zeros(grad.shape)
    for row, draw, out in zip(grad.double().cpu().numpy(), draws.tolist(), estimate, strict=True):
        ends = np.cumsum(np.abs(row), dtype=np.longdouble)
        if step := ends[-1] / points:
            hit = np.searchsorted(ends, (np.longdouble(draw) + np.arange(points)) * step, "right")
            out[hit] = np.sign(row[hit]) * np.maximum(np.abs(row[hit]), step)
    return torch.from_numpy(estimate)


def dense(ids, values, classes):
    ids, values = ids.cpu().long(), values.cpu().double()
    return values.new_zeros(len(ids), classes).scatter_add_(1, ids, values)
