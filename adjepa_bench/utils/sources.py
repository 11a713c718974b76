"""Find the source files of a module, and check that a text is the code that was imported."""

import ast
import hashlib
import importlib.util
import inspect
import site
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import psutil

# The protocol, task and library versions identify these packages, so imports of them are ignored.
LIBRARY_PACKAGES = frozenset({"adjepa_bench", "distractor_envs", "gymnasium", "torch"})
_CLOCK_RESOLUTION_SECONDS = 2


def read_source(path: Path) -> bytes:
    """Return the file's contents with LF line endings, so that a checkout cannot change a hash."""
    return path.read_bytes().replace(b"\r\n", b"\n")


@lru_cache(maxsize=1024)
def hash_text(text: bytes, exact_text: bool) -> str:
    """Return the SHA-256 of source code, without its comments and layout unless `exact_text`."""
    return hashlib.sha256(text if exact_text else ast.unparse(ast.parse(text)).encode()).hexdigest()


def get_import_root(module_name: str, path: Path) -> Path:
    """Return the directory from which `path` is imported as `module_name`."""
    return path.parents[module_name.count(".") + (path.name == "__init__.py")]


def is_site_packages(directory: Path) -> bool:
    """Return whether `directory` is where this interpreter installs packages."""
    return directory in {Path(path).resolve() for path in site.getsitepackages()}


def find_source_files(
    module_name: str,
    path: Path,
    read: Callable[[str, Path], bytes],
    include_packages: bool = False,
) -> dict[Path, str]:
    """Find a module's file and the files that it imports from its own package or directory.

    Imports are parsed from the text, so an import inside a function counts before it has run.

    Args:
        module_name: The module's full name.
        path: Its file.
        read: Returns the text of a module name and path.
        include_packages: Also follow the `__init__.py` of each enclosing package.

    Returns:
        The module name of each file.
    """
    root, own_package = get_import_root(module_name, path), module_name.partition(".")[0]
    is_installed = is_site_packages(root)
    names: dict[Path, str] = {}
    pending = [(module_name, path)]
    while pending:
        name, path = pending.pop()
        if path in names:
            continue
        names[path] = name
        enclosing_package = ".".join(path.relative_to(root).parent.parts)
        imports = list(_parse_imports(read(name, path), path, enclosing_package))
        for imported in imports + [name.rpartition(".")[0]] * (include_packages and "." in name):
            package = imported.partition(".")[0]
            if package != own_package and (is_installed or package in LIBRARY_PACKAGES):
                continue
            stem = root.joinpath(*imported.split("."))
            candidates = (stem.with_suffix(".py"), stem / "__init__.py")
            pending += [(imported, file) for file in candidates if file.is_file()]
    return names


def _parse_imports(text: bytes, path: Path, package: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(text, path.name)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            name = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (name, *(f"{name}.{alias.name}" for alias in node.names))


def was_modified_during_process(path: Path) -> bool:
    """Return whether `path` can have changed since this process imported it."""
    status, process_start = path.stat(), psutil.Process().create_time()
    return max(status.st_mtime, status.st_ctime) > process_start - _CLOCK_RESOLUTION_SECONDS


def matches_functions(namespace: ModuleType | type, file_name: str, text: bytes) -> bool:
    """Return whether each function of `namespace` that is from `file_name` compiles from `text`."""
    try:
        compiled = set(_walk_code(compile(text, file_name, "exec", dont_inherit=True)))
    except SyntaxError:
        return False
    loaded = (function.__code__ for function in _walk_functions(namespace, set()))
    return all(code in compiled for code in loaded if code.co_filename == file_name)


def matches_definitions(namespace: ModuleType | type, statements: list[ast.stmt]) -> bool:
    """Return whether `namespace` has the constants and the methods that `statements` define."""
    members, constants = vars(namespace), {}
    for statement in statements:
        match statement:
            case ast.ClassDef(name=name, body=body) if isinstance(members.get(name), type):
                if not matches_definitions(members[name], body):
                    return False
            case ast.FunctionDef(name=name) if isinstance(namespace, type):
                if name not in members and not name.startswith("__"):  # which Python mangles
                    return False
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=value)
            ):
                constants[name] = value
    # A script that is still running has not yet assigned all of its variables.
    return all(
        members[name] == value.value if name in members else not isinstance(namespace, type)
        for name, value in constants.items()
        if isinstance(value, ast.Constant)
        and isinstance(value.value, int | float | str)
        and isinstance(members.get(name, 0), int | float | str)
    )


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _walk_functions(namespace: Any, visited: set[int]) -> Iterator[FunctionType]:
    visited.add(id(namespace))
    module_name = namespace.__module__ if isinstance(namespace, type) else namespace.__name__
    for member in list(vars(namespace).values()):
        if isinstance(member, type):
            if member.__module__ == module_name and id(member) not in visited:
                yield from _walk_functions(member, visited)
        elif isinstance(member, FunctionType | staticmethod | classmethod | property):
            wrapped: Any = member.fget if isinstance(member, property) else member
            if isinstance(function := inspect.unwrap(wrapped), FunctionType):
                yield function
