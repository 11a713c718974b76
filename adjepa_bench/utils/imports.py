"""Load users' code by module name or file path, and hash the code that was loaded."""

import importlib
import inspect
import sys
import uuid
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from adjepa_bench.errors import UsageError
from adjepa_bench.utils import sources
from adjepa_bench.utils.hashing import hash_json
from adjepa_bench.utils.pinning import (
    UNPINNED_PACKAGES,
    PinnedSources,
    get_active_sources,
    pin_sources,
)

_latest_sources: dict[str, PinnedSources] = {}  # by file path: those that last executed the file


def split_reference(reference: str) -> tuple[str, str]:
    """Split `module:Name` or `file.py:Name` into the module or absolute path, and the name."""
    module_path, _, name = reference.rpartition(":")
    if module_path.endswith(".py"):
        module_path = str(Path(module_path).expanduser().resolve())
    return module_path, name


def load_module(module_path: str) -> ModuleType:
    """Import a module, or execute a file.

    A file is executed once in each `pin_sources` block. Outside of one, it is executed again only
    if it or one of its helpers has changed.

    Args:
        module_path: A module's name, or the absolute path of a `.py` file.

    Raises:
        UsageError: The file does not exist, or importing it raises an exception.
    """
    pinned = get_active_sources()
    if not pinned and (latest := _latest_sources.get(module_path)):
        pinned = latest if latest.is_unchanged_on_disk(module_path) else None
    with pin_sources(pinned) as pinned:
        is_file = module_path.endswith(".py")
        if is_file and module_path not in pinned and not Path(module_path).is_file():
            raise UsageError(f"no such file: {module_path}")
        try:
            return (_load_file if is_file else _load_by_name)(module_path, pinned)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise UsageError(f"cannot import {module_path}: {cause}") from error


def _load_by_name(name: str, pinned: PinnedSources) -> ModuleType:
    if name in pinned and name != "__main__":
        return pinned.import_module(name)
    if "" not in sys.path:  # `python -m` searches the working directory; a console script does not.
        sys.path.append("")
    module = importlib.import_module(name)
    _pin_if_users_code(module, pinned)
    return module


def _load_file(path: str, pinned: PinnedSources) -> ModuleType:
    if path not in pinned:
        pinned.pin_file(Path(path))
    _latest_sources[path] = pinned
    directory = str(Path(path).parent)
    sys.path.insert(0, directory)  # as `python file.py` does
    try:
        return pinned.import_module(path)
    finally:  # Last on the path, it serves later imports but shadows no library.
        sys.path.remove(directory)
        if directory not in sys.path:
            sys.path.append(directory)


def get_source_path(module: ModuleType | None) -> Path | None:
    """Return the absolute path of the module's `.py` file, or None if it has none."""
    path = Path(getattr(module, "__file__", None) or "")
    is_pinned = isinstance(getattr(module, "__loader__", None), PinnedSources)
    return path.resolve() if path.suffix == ".py" and (is_pinned or path.is_file()) else None


def _get_name(module: ModuleType) -> str:
    return module.__spec__.name if module.__spec__ else module.__name__  # even under `python -m`


def _get_package(module: ModuleType) -> str:
    return _get_name(module).partition(".")[0]


def is_installed(module: ModuleType) -> bool:
    """Return whether `module` is part of a library and not of a user's project."""
    path = get_source_path(module)
    return (
        not path
        or _get_package(module) in UNPINNED_PACKAGES
        or path.is_relative_to(Path(inspect.__file__).resolve().parent)  # the standard library
        or sources.is_site_packages(sources.get_import_root(_get_name(module), path))
    )


def _pin_if_users_code(module: ModuleType, pinned: PinnedSources) -> None:
    if module.__name__ not in pinned and not is_installed(module):
        pinned.pin_module(module, _get_name(module), Path(str(module.__file__)).resolve())


@cache
def _read_installed_sources(module: ModuleType) -> set[bytes]:
    if not (path := get_source_path(module)):
        return set()
    files = sources.find_source_files(_get_name(module), path, lambda _, p: sources.read_source(p))
    return set(map(sources.read_source, files))


def _get_module_digests(modules: Iterable[ModuleType], exact_text: bool) -> set[str]:
    digests: set[str] = set()
    with pin_sources() as pinned:
        for module in modules:
            _pin_if_users_code(module, pinned)
            if module.__name__ in pinned:
                digests |= pinned.get_digests(module.__name__, exact_text)
            else:
                digests |= {
                    sources.hash_text(t, exact_text) for t in _read_installed_sources(module)
                }
    return digests


@cache
def _get_process_digest(definition: Any) -> str:
    return uuid.uuid4().hex


def get_source_digests(
    definition: Any, exact_text: bool = False, ignored_parents: Collection[type] = ()
) -> set[str]:
    """Return a digest of each source file of a class or function, as it was loaded.

    Args:
        definition: The class or function.
        exact_text: Whether comments and layout count.
        ignored_parents: Base classes whose files are left out.

    Returns:
        The digests. They are unique to this process if no file determines the code, as for a class
        from a notebook, from a function's body or from before a reload.
    """
    module = sys.modules.get(definition.__module__)
    if module is None or not get_source_path(module) or _is_unreachable(definition, module):
        return {_get_process_digest(definition)}
    parents = (p for p in getattr(definition, "__mro__", ()) if p not in ignored_parents)
    parent_modules = filter(None, map(inspect.getmodule, parents))
    libraries = sources.LIBRARY_PACKAGES | sys.stdlib_module_names
    return _get_module_digests(
        {module, *(m for m in parent_modules if _get_package(m) not in libraries)}, exact_text
    )


def _is_unreachable(definition: Any, module: ModuleType) -> bool:
    current = getattr(module, definition.__qualname__, definition)
    is_replaced = isinstance(definition, type) and current is not definition
    return is_replaced or "<locals>" in definition.__qualname__


def hash_modules(modules: Iterable[ModuleType], exact_text: bool = False) -> str:
    """Return a hash of the modules and of their helpers, as they were loaded."""
    return hash_json(sorted(_get_module_digests(modules, exact_text)))


def hash_source(definition: Any, exact_text: bool = False) -> str:
    """Return a hash of `get_source_digests(definition, exact_text)`."""
    return hash_json(sorted(get_source_digests(definition, exact_text)))
