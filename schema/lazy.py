"""Public names that are imported on first use, so that a program loads only the libraries it needs."""

import importlib
import sys
from collections.abc import Callable
from typing import Any


def lazy_attributes(package: str, homes: dict[str, str]) -> Callable[[str], Any]:
    """A module's `__getattr__`. `homes` gives the module, relative to the package, that defines each name."""

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        home = importlib.import_module(homes[name], package)
        value = home if homes[name] == f".{name}" else getattr(home, name)
        setattr(sys.modules[package], name, value)
        return value

    return get
