"""Keep users' code as it was when a sweep began, in this process and in its workers."""

import ast
import importlib
import sys
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from adjepa_bench.utils import sources
from adjepa_bench.utils.hashing import hash_json

# Evicting these from sys.modules would duplicate classes that the harness already holds.
UNPINNED_PACKAGES = sources.LIBRARY_PACKAGES | {"adjepa_baselines", "adjepa_adapters"}


@dataclass(frozen=True)
class _Source:
    text: bytes
    # Random, and set only if the file was edited after its import, so that `text` is not loaded.
    stale_id: str = ""

    def get_digest(self, exact_text: bool = True) -> str:
        return self.stale_id or sources.hash_text(self.text, exact_text)


@dataclass(frozen=True)
class _Program:
    """A module and its helpers."""

    module_name: str
    paths: dict[str, Path]  # by module name; a directory for a namespace package
    hashed_paths: list[Path]  # leaves out packages that are only imported implicitly


# By module name. A reload replaces the spec, which invalidates the entry.
_imported_sources: dict[str, tuple[ModuleSpec | None, _Source]] = {}
_active: list[PinnedSources] = []
_activation_lock = threading.Lock()
_unpickled: dict[str, PinnedSources] = {}  # by sweep id; only the latest sweep's


class PinnedSources(MetaPathFinder, Loader):
    """The texts of users' modules, and an importer that serves them in place of the files.

    It is pickled with each cell, so a worker needs no access to the files.
    """

    def __init__(self, sweep_id: str | None = None):
        self._sweep_id = sweep_id or uuid.uuid4().hex
        self._sources: dict[Path, _Source] = {}
        self._programs: dict[str, _Program] = {}  # by module name, and by path for a file.py
        self._modules: dict[tuple[str, Path], ModuleType] = {}
        self._importable: dict[str, Path] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return self._restore, (self._sweep_id, self._sources, self._programs)

    @staticmethod
    def _restore(
        sweep_id: str, texts: dict[Path, _Source], programs: dict[str, _Program]
    ) -> PinnedSources:
        """Return one object for all cells of a sweep, so that a worker executes a file once."""
        pinned = _unpickled.get(sweep_id) or PinnedSources(sweep_id)
        _unpickled.clear()
        _unpickled[sweep_id] = pinned
        pinned._sources |= texts
        pinned._programs |= programs
        return pinned

    def __contains__(self, module_path: str) -> bool:
        return module_path in self._programs

    def pin_file(self, path: Path) -> None:
        """Read the script `path` and its helpers, without executing them."""
        paths = sources.find_source_files("_file", path, self._read_file)
        # Named by content, so that classes of an earlier version keep their own module.
        name = f"_file_{hash_json([str(path), [self._sources[p].get_digest() for p in paths]])}"
        self._programs[name] = self._programs[str(path)] = self._find_program(
            name, path, self._read_file
        )

    def pin_module(self, module: ModuleType, module_name: str, path: Path) -> None:
        """Record the code of an imported `module` and of its helpers, as it was imported."""
        program = self._find_program(module_name, path, self._read_imported)
        for name, file in list(program.paths.items()):
            imported = sys.modules.get(name)
            if imported and (file.is_dir() or _is_module_of(imported, file)):
                self._modules.setdefault((name, file), imported)
            elif imported:  # The file is shadowed by another module of its name.
                del program.paths[name]
        self._programs[module.__name__] = program
        self._importable |= program.paths
        files = {name: file for name, file in program.paths.items() if file in self._sources}
        if any(self._sources[file].stale_id for file in files.values()):
            # No text reproduces the imported code, so workers must receive the objects.
            for name in files.keys() & sys.modules.keys():
                cloudpickle.register_pickle_by_value(sys.modules[name])

    def get_digests(self, module_name: str, exact_text: bool) -> set[str]:
        """Return the digests of the files of a pinned module."""
        paths = self._programs[module_name].hashed_paths
        return {self._sources[path].get_digest(exact_text) for path in paths}

    def is_unchanged_on_disk(self, module_path: str) -> bool:
        """Return whether the files of a pinned module still hold the pinned texts."""
        return all(
            path.is_file() and sources.read_source(path) == self._sources[path].text
            for path in self._programs[module_path].hashed_paths
        )

    def import_module(self, module_path: str) -> ModuleType:
        """Import a pinned module or file. Its helpers replace any others of the same names."""
        program = self._programs[module_path]
        self._install(program)
        return importlib.import_module(program.module_name)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Serve imports from the pinned texts within the block."""
        # A nested block leaves sys.meta_path alone, since another thread may be iterating over it.
        with _activation_lock:
            if self not in _active:
                for program in self._programs.values():
                    self._install(program)
                sys.meta_path.insert(0, self)
            _active.append(self)
        try:
            yield
        finally:
            with _activation_lock:
                _active.pop(len(_active) - 1 - _active[::-1].index(self))
                if self not in _active:
                    sys.meta_path.remove(self)

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (file := self._importable.get(fullname)) is None:
            return None
        directory = file if file not in self._sources else file.parent
        is_package = file not in self._sources or file.name == "__init__.py"
        locations = [str(directory)] if is_package else None
        return spec_from_file_location(
            fullname, file, loader=self, submodule_search_locations=locations
        )

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        path = self._importable[name]
        self._modules[name, path] = module
        if path not in self._sources:
            return
        _imported_sources[name] = module.__spec__, self._sources[path]
        try:
            with warnings.catch_warnings():  # Each sweep executes an environment's file again.
                warnings.filterwarnings("ignore", ".*Overriding environment")
                exec(compile(self._sources[path].text, path, "exec"), vars(module))
        except BaseException:
            del self._modules[name, path]
            raise

    def get_source(self, fullname: str) -> str | None:
        """Return a module's text, for tracebacks and `inspect` on a worker without the file."""
        source = self._sources.get(self._importable.get(fullname, Path()))
        return decode_source(source.text) if source else None

    def _install(self, program: _Program) -> None:
        self._importable |= program.paths
        for name, path in program.paths.items():
            if module := self._modules.get((name, path)):
                sys.modules[name] = module
            elif sys.modules.pop(name, None):
                for submodule in [n for n in sys.modules if n.startswith(f"{name}.")]:
                    del sys.modules[submodule]

    def _find_program(
        self, module_name: str, path: Path, read: Callable[[str, Path], bytes]
    ) -> _Program:
        root = sources.get_import_root(module_name, path)
        names = sources.find_source_files(module_name, path, read, include_packages=True)
        paths = {name: file for file, name in names.items()}
        for parts in [name.split(".") for name in paths]:
            for length in range(1, len(parts)):
                paths.setdefault(".".join(parts[:length]), root.joinpath(*parts[:length]))
        excluded = UNPINNED_PACKAGES | sys.stdlib_module_names | {"__main__"}
        # Sorted, so that a package is installed before its submodules.
        paths = {n: paths[n] for n in sorted(paths) if n.partition(".")[0] not in excluded}
        return _Program(
            module_name, paths, list(sources.find_source_files(module_name, path, read))
        )

    def _read_file(self, name: str, path: Path) -> bytes:
        if path not in self._sources:
            self._sources[path] = _Source(sources.read_source(path))
        return self._sources[path].text

    def _read_imported(self, name: str, path: Path) -> bytes:
        candidates = (sys.modules.get(name), sys.modules["__main__"])  # `python -m name`
        module = next((m for m in candidates if m and _is_module_of(m, path)), None)
        if module and path not in self._sources:
            self._sources[path] = _get_imported_source(module, path)
        return self._read_file(name, path)


def _is_module_of(module: ModuleType, path: Path) -> bool:
    return Path(getattr(module, "__file__", None) or "").resolve() == path.resolve()


def _get_imported_source(module: ModuleType, path: Path) -> _Source:
    """Return the text from which `module` was imported, although `path` may have been edited."""
    file_name = str(module.__file__)
    spec, source = _imported_sources.get(module.__name__, (None, None))
    source = source if spec is module.__spec__ else None
    # IPython's autoreload can replace functions without a reload.
    if source and not source.stale_id and sources.matches_functions(module, file_name, source.text):
        return source
    text = sources.read_source(path)
    if not sources.was_modified_during_process(path) or (
        sources.matches_functions(module, file_name, text)
        and sources.matches_definitions(module, ast.parse(text).body)
    ):
        source = _Source(text)
    elif not (source and source.stale_id and source.text == text):
        source = _Source(text, uuid.uuid4().hex)
    _imported_sources[module.__name__] = module.__spec__, source
    return source


def get_active_sources() -> PinnedSources | None:
    """Return the sources of the innermost `pin_sources` block, if there is one."""
    return _active[-1] if _active else None


@contextmanager
def pin_sources(pinned: PinnedSources | None = None) -> Iterator[PinnedSources]:
    """Within the block, read and execute each of the users' modules at most once.

    Args:
        pinned: The sources to use. Default: those of the enclosing block, or new ones.
    """
    pinned = pinned or get_active_sources() or PinnedSources()
    with pinned.activate():
        yield pinned
