"""The one way in which hot loops are compiled."""

from streampack.base.jit.kernels import kernel, lean_kernel, wrapping_kernel
from streampack.base.jit.python import in_python, repeatable

__all__ = ["in_python", "kernel", "lean_kernel", "repeatable", "wrapping_kernel"]
