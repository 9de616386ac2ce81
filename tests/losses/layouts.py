import torch


def layouts(values):
    """Return the same values: as they are, in two other orders, with gaps, and cropped."""

    def inside(step):
        padded = values.new_full([2 * size + 1 for size in values.shape], torch.nan)
        return padded[tuple(slice(1, 1 + step * size, step) for size in values.shape)].copy_(values)

    moved = (values.movedim(1, to).contiguous().movedim(to, 1) for to in (-1, 0))
    return [values, *moved, inside(2), inside(1)]
