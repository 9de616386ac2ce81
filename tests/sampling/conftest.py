from ..losses.conftest import backend, kernel

# As for those losses, the CUDA C++ backend has no kernels here.
__all__ = ["backend", "kernel"]
