"""Snapshot the Python state that a model keeps outside `state_dict()`.

Neither a checkpoint of tensors nor a CUDA graph records that state, so both need to know whether
training changes it.
"""

import pickle
import random
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# Their classes and functions hold no state of a model, only loggers and caches.
_LIBRARIES = (
    *("builtins", "torch", "adjepa_bench"),
    *("omegaconf", "tensordict", "torchrl", "transformers"),
)


@dataclass(frozen=True)
class Attribute:
    """One leaf value. If `container` is set, `container[key] = value` restores it."""

    value: Any
    container: Any = None
    key: Any = None


Snapshot = dict[str, Attribute]  # by path, such as "model.encoder.step_count"


def take_snapshot(
    roots: dict[str, Any], describe_tensor: Callable[[Tensor], Any], excluded: list[Any]
) -> Snapshot:
    """Record every value that is reachable from `roots`.

    The search covers instance attributes, containers, the class attributes of modules, and the
    closures and globals that their methods name.

    Args:
        roots: The objects to search, by name.
        describe_tensor: Returns the value by which a tensor is compared.
        excluded: Objects that are not searched.
    """
    snapshot: Snapshot = {}
    visited = {id(value): value for value in excluded}
    pending: deque[Any] = deque((name, value, None, None, True) for name, value in roots.items())
    while pending:
        path, value, container, key, is_owned = pending.popleft()
        if _is_literal(value):
            snapshot[path] = Attribute(value, container if is_owned else None, key)
        elif isinstance(value, Tensor):
            snapshot[path] = Attribute(describe_tensor(value))
        elif id(value) not in visited and not isinstance(value, ModuleType | type):
            visited[id(value)] = value
            if (members := _get_members(value)) is None:
                snapshot[path] = Attribute(_describe_opaque(value))
                continue
            container = members if type(members) in (dict, list) else None
            items = members.items() if isinstance(members, Mapping) else enumerate(members)
            is_owned = is_owned and not isinstance(value, FunctionType)
            for index, (key, item) in enumerate(items):
                name = key if _is_literal(key) else index
                pending.append((f"{path}.{name}", item, container, key, is_owned))
            for name, item in _list_class_attributes(value, visited):
                pending.append((name, item, None, None, False))
    return snapshot


def find_changes(before: Snapshot, after: Snapshot) -> list[str]:
    """Return the paths that were added, removed or changed."""
    return [
        path
        for path in before | after
        if path not in before
        or path not in after
        or not (before[path].value is after[path].value or before[path].value == after[path].value)
    ]


def compute_checksum(tensor: Tensor) -> int:
    """Return a checksum of the contents of `tensor`."""
    dense = tensor.detach().cpu().to_dense().flatten().clone(memory_format=torch.contiguous_format)
    return zlib.crc32(dense.view(torch.uint8).numpy().data)


def _is_literal(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_literal, value))
    return value is None or type(value) in (bool, int, float, str)


def _get_members(value: Any) -> Any:
    """Return the mapping or sequence of what `value` refers to, or None if it is opaque."""
    if isinstance(value, Mapping | list | tuple | deque):
        return value
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, FunctionType):
        if (value.__module__ or "").partition(".")[0] in _LIBRARIES:
            return ()
        names = [name for name in value.__code__.co_names if name in value.__globals__]
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        members = {name: value.__globals__[name] for name in names}
        for name, cell in cells:
            with suppress(ValueError):  # The variable is not bound yet.
                members[name] = cell.cell_contents
        return members
    if isinstance(value, random.Random | np.ndarray | Iterator):
        return None
    return getattr(value, "__dict__", None)


def _list_class_attributes(value: Any, visited: dict[int, Any]) -> Iterator[tuple[str, Any]]:
    for cls in type(value).__mro__ if isinstance(value, nn.Module) else ():
        if id(cls) not in visited and cls.__module__.partition(".")[0] not in _LIBRARIES:
            visited[id(cls)] = cls
            for name, item in vars(cls).items():
                if isinstance(item, FunctionType) or not name.startswith("__"):
                    yield f"{cls.__name__}.{name}", item


def _describe_opaque(value: Any) -> Any:
    try:
        return zlib.crc32(pickle.dumps(value))
    except Exception:
        # An iterator's position is unknown, so it never compares equal.
        return object() if isinstance(value, Iterator) else id(value)
