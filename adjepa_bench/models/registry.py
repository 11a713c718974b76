"""Find a model by its registered name, `package.module:Class` or `path/to/file.py:Class`."""

import json
import sys
from dataclasses import dataclass
from functools import cache
from importlib import resources
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

from adjepa_bench.errors import UsageError, make_unknown_name_error
from adjepa_bench.utils.hashing import hash_json
from adjepa_bench.utils.imports import (
    get_source_digests,
    get_source_path,
    is_installed,
    load_module,
    split_reference,
)

if TYPE_CHECKING:
    from adjepa_bench.models.base import WorldModel

ENTRY_POINT_GROUP = "adjepa_bench.models"
_ADAPTER_PREFIX = "adjepa_adapters."


@dataclass(frozen=True)
class ModelReference:
    """A model's name and where to load it from. It can be sent to a worker."""

    name: str  # as results store it
    module_path: str = ""  # a module's name, or a file's absolute path
    attribute: str = ""
    model_class: Any = None  # the class itself, if the caller passed it
    is_registered: bool = False

    def load(self) -> type[WorldModel]:
        """Return the class. Raise `UsageError` if it is missing or is not a `WorldModel`."""
        from adjepa_bench.models.base import WorldModel  # Listing models must not import torch.

        def is_model(member: Any) -> bool:
            return isinstance(member, type) and issubclass(member, WorldModel)

        model_class = self.model_class
        if model_class is None:
            members = vars(load_module(self.module_path))
            if self.attribute not in members:
                names = (n for n, m in members.items() if is_model(m) and m is not WorldModel)
                kind = f"class in {self.module_path}:"
                raise make_unknown_name_error(kind, self.attribute, names)
            model_class = members[self.attribute]
        if not is_model(model_class):
            raise UsageError(f"{self.name} is not a subclass of adjepa_bench.WorldModel")
        return model_class

    def get_version(self) -> int | None:
        """Return the `version` in a registered model's own class body, else None."""
        return _get_declared_version(self.load()) if self.is_registered else None

    def get_path(self) -> Path | None:
        """Return the user's file of this model; None for a library's or a notebook's class."""
        if self.module_path.endswith(".py"):
            return Path(self.module_path)
        module = sys.modules.get(self.load().__module__)
        return None if module is None or is_installed(module) else get_source_path(module)

    def get_source(self) -> str:
        """Return `Result.model_source`: the declared version, or a hash of the loaded code."""
        if (version := self.get_version()) is not None:
            return f"v{version}"
        digests, versions = _describe_code(self.load())
        return hash_json(sorted(digests | {f"{name} v{n}" for name, n in versions.items()}))

    def matches_source(self, model_source: str) -> bool:
        """Return whether a stored `Result.model_source`, of any schema, identifies this model."""
        if model_source == self.get_source():
            return True
        # Schema 1 hashed the files of the baselines that now declare version 1.
        digests, versions = _describe_code(self.load())
        released = _read_released_digests()
        if not all(version == 1 and name in released for name, version in versions.items()):
            return False
        return model_source == hash_json(
            sorted(digests.union(*map(released.__getitem__, versions)))
        )


def _get_declared_version(model_class: type) -> int | None:
    version = vars(model_class).get("version")
    if version is not None and (type(version) is not int or version < 1):
        raise UsageError(f"{model_class.__name__}.version must be 1 or more, not {version!r}")
    return version


def _describe_code(model_class: type) -> tuple[set[str], dict[str, int]]:
    """Return the digests of the unversioned code, and the version of each registered base."""
    names = _get_names_by_target(_list_targets())
    versions: dict[str, int] = {}
    versioned_classes: set[type] = set()
    for base in model_class.__mro__:
        name = names.get(_get_target(base))
        if name and base not in versioned_classes and (version := _get_declared_version(base)):
            versions[name] = version
            versioned_classes.update(base.__mro__)
    if model_class in versioned_classes:
        return set(), versions
    return get_source_digests(model_class, True, versioned_classes), versions


@cache
def _read_released_digests() -> dict[str, list[str]]:
    """Return the SHA-256 of each file of each baseline in adjepa-bench 0.1.0."""
    return json.loads(resources.files(__package__).joinpath("released_sources.json").read_bytes())


def _get_target(model_class: type) -> str:
    return f"{model_class.__module__}:{model_class.__qualname__}"


def _list_targets() -> dict[str, list[str]]:
    targets: dict[str, list[str]] = {}
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        targets.setdefault(entry.name, []).append(f"{entry.module}:{entry.attr}")
    return targets


def _get_names_by_target(targets_by_name: dict[str, list[str]]) -> dict[str, str]:
    return {targets[0]: name for name, targets in targets_by_name.items() if len(targets) == 1}


def list_models(*, adapters: bool = True) -> list[str]:
    """List the models of the `adjepa_bench.models` entry-point group, controls included.

    Args:
        adapters: Whether to include the models that need the `adapters` extra.

    Returns:
        Their names, sorted.
    """
    return sorted(
        name
        for name, targets in _list_targets().items()
        if adapters or not targets[0].startswith(_ADAPTER_PREFIX)
    )


def find_model(model: Any) -> ModelReference:
    """Resolve a model without importing it.

    Args:
        model: A registered name, `package.module:Class`, `path/to/file.py:Class` or a class.

    Raises:
        UsageError: `model` is none of those, or its name is registered twice.
    """
    registered = _list_targets()
    names = _get_names_by_target(registered)
    if isinstance(model, type):
        name = names.get(_get_target(model))
        return ModelReference(name or model.__name__, model_class=model, is_registered=bool(name))
    if not isinstance(model, str):
        raise UsageError(f"a model is a name or a WorldModel class, not a {type(model).__name__}")
    if len(targets := registered.get(model, [model])) > 1:
        raise UsageError(f"{model!r} is registered twice. Name one of: {', '.join(targets)}")
    module_path, attribute = split_reference(targets[0])
    if model.endswith(".py"):
        raise UsageError(f"name the class too: {model}:ClassName")
    if not module_path:
        raise make_unknown_name_error("model", model, registered)
    name = model if model in registered else names.get(targets[0])
    default_name = f"{Path(module_path).name}:{attribute}"
    return ModelReference(name or default_name, module_path, attribute, is_registered=bool(name))
