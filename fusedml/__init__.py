"""Fused Triton kernels, and the torch modules and models built from them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusedml import functional, models, modules, optim
    from fusedml.backend import use_backend
    from fusedml.patching import explain, patch, unpatch

__version__ = "0.1.0"
__all__ = ["explain", "functional", "models", "modules", "optim", "patch", "unpatch", "use_backend"]

_HOMES = {"use_backend": "backend", "patch": "patching", "unpatch": "patching", "explain": "patching"}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `fusedml --help` does not wait for torch."""
    if name in _HOMES:
        globals()[name] = getattr(importlib.import_module(f"fusedml.{_HOMES[name]}"), name)
        return globals()[name]
    if name in __all__:
        return importlib.import_module(f"fusedml.{name}")
    raise AttributeError(f"module 'fusedml' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
