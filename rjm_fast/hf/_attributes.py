"""Gives an object attributes for a while, without going through ``nn.Module.__setattr__``."""

import contextlib
from collections.abc import Iterator
from typing import Any


def assign(owner: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Set entries of the owner's ``__dict__``, or remove those that are None. Return the undo."""
    attributes = owner.__dict__
    earlier = {name: attributes.get(name) for name in values}
    for name, value in values.items():
        if value is not None:
            attributes[name] = value
        elif name in attributes:
            del attributes[name]
    return earlier


@contextlib.contextmanager
def assigned(*changes: tuple[Any, dict[str, Any]]) -> Iterator[None]:
    """Within it, each owner has been given its values by `assign`."""
    undo = [(owner, assign(owner, values)) for owner, values in changes]
    try:
        yield
    finally:
        for owner, earlier in undo:
            assign(owner, earlier)
