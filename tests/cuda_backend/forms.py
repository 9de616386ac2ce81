"""A small shape for each way that the kernels can be laid over the data, on the tiny GPU."""

FORMS = {
    "wide, several rows a block": (37, 29),
    "wide, a block a row": (5, 403),
    "wide, partly held": (5, 1203),
    "wide, sliced": (1, 2003),
    "tile of rows": (300, 7),
    "tile of positions": (2, 7, 131),
    "tile of positions, in chunks": (2, 203, 27),
    "tile of positions, sliced": (1, 301, 9),
}


def form_of(plan, element_size):
    if plan.tiles:
        name = "tile of positions" if plan.class_major else "tile of rows"
        chunks = ", in chunks" if plan.held < plan.slice_classes else ""
        return name + (", sliced" if plan.slices > 1 else chunks)
    if plan.slices > 1:
        return "wide, sliced"
    if plan.held < plan.slice_classes * element_size // 16:
        return "wide, partly held"
    return "wide, a block a row" if plan.team == plan.threads else "wide, several rows a block"
