"""One file per method. A file added to this folder is found without another change."""

import os
import pkgutil
import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from hrn.errors import HrnError, unknown
from hrn.files import user_path
from hrn.models.method import METHODS, Method

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")


def method_named(name: str) -> type[Method]:
    """A built-in method, one that the program has defined, or one from `HRN_METHODS`' files."""
    for file in filter(None, os.environ.get("HRN_METHODS", "").split(os.pathsep)):
        if name not in METHODS:
            _import_file(user_path(file).absolute())
    if name not in METHODS:
        error = unknown("method", name, sorted(METHODS))
        raise HrnError(f"{error} For a method of your own, set HRN_METHODS to its Python file.")
    return METHODS[name]


def _import_file(path: Path) -> None:
    spec = spec_from_file_location(f"{__name__}.user_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise HrnError(f"HRN_METHODS names {path}, which is no Python file. Check the path.")
    sys.modules[spec.name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
