"""One file per method. A file added to this folder is found without another change."""

import pkgutil
from importlib import import_module

from hrn.errors import unknown
from hrn.models.method import METHODS, Method

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")


def method_named(name: str) -> type[Method]:
    if name not in METHODS:
        raise unknown("method", name, sorted(METHODS))
    return METHODS[name]
