"""Caffe's compiled module, from which scripts take the names that the package has too."""

from typing import Any

from grouphead import pycaffe


def __getattr__(name: str) -> Any:
    if name in pycaffe.__all__ or name == "__version__":
        return getattr(pycaffe, name)
    raise AttributeError(f"module 'caffe._caffe' has no attribute {name!r}")


__all__ = [name for name in pycaffe.__all__ if name not in pycaffe._SUBMODULES]
