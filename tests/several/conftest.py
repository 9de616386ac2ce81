from ..linear.conftest import products, skips  # noqa: F401
