"""Detect clinically significant prostate cancer on MRI. Start with `cspca.load`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from analysis.errors import InputError

if TYPE_CHECKING:
    from cspca.api import Model, Result, load

__all__ = ["InputError", "Model", "Result", "load"]


def __getattr__(name: str) -> Any:
    """The API needs torch, which takes seconds to import, and most commands do not."""
    if name in __all__:
        return getattr(import_module("cspca.api"), name)
    raise AttributeError(f"module 'cspca' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
