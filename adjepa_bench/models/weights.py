"""Store state dicts in safetensors files with JSON metadata in the header. Nothing is pickled."""

import json
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from adjepa_bench.errors import ModelError, UsageError

FORMAT_VERSION = 1
_HEADER_KEY = "adjepa_bench"
_EXTRA_STATE_KEY = "extra_state"  # in the metadata: the entries that are not tensors


def pack(state: Mapping[str, Any], metadata: dict[str, Any]) -> bytes:
    """Serialize a state dict.

    Args:
        state: Tensors, NumPy arrays, scalars and strings, or lists, tuples and dicts of them.
        metadata: JSON values for the header.

    Returns:
        The contents of a safetensors file.

    Raises:
        ModelError: An entry of `state` holds any other type.
    """
    tensors, extra_state = _extract_tensors(state)
    # safetensors refuses tied weights and strided layouts, so each tensor is copied.
    copies = {
        name: value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, value in tensors.items()
    }
    header = {"format_version": FORMAT_VERSION, **metadata}
    if extra_state:
        header[_EXTRA_STATE_KEY] = extra_state
    return safetensors.torch.save(copies, {_HEADER_KEY: json.dumps(header)})


def unpack(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Read a safetensors file.

    Returns:
        The state dict, and the metadata, which is empty if another program wrote the file.

    Raises:
        UsageError: The file is missing, corrupt or in a newer format.
    """
    try:
        with safe_open(path, "pt") as file:
            metadata = json.loads((file.metadata() or {}).get(_HEADER_KEY, "{}"))
            state = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if metadata.get("format_version", FORMAT_VERSION) <= FORMAT_VERSION:
            for name, value in metadata.pop(_EXTRA_STATE_KEY, {}).items():
                state[name] = _decode(value, state.pop)
            return state, metadata
    except (OSError, SafetensorError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read {path} as a safetensors file: {error}") from error
    except (AttributeError, KeyError, TypeError) as error:
        raise UsageError(f"cannot read {path}: its metadata is malformed ({error!r})") from error
    raise UsageError(f"{path} was written by a newer adjepa-bench. Upgrade to read it")


def load_into(model: nn.Module, path: Path) -> None:
    """Load the weights at `path` into `model`. The file may omit the aliases of a tied tensor.

    Raises:
        UsageError: The file is unreadable, or its keys or shapes differ from the model's.
    """
    state = unpack(path)[0]
    try:
        model.load_state_dict(_get_aliases(model, state) | state)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:400]
        raise UsageError(
            f"{path} does not fit this model, configuration and task: {cause}"
        ) from error


def check_serializable(model: nn.Module) -> None:
    """Raise `ModelError` if `pack` would refuse `model.state_dict()`."""
    _extract_tensors(model.state_dict())


def _get_aliases(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the model's tensors whose whole storage is overwritten by loading `state`."""
    tensors = {k: v for k, v in model.state_dict().items() if isinstance(v, Tensor)}
    loaded_addresses = {
        value.data_ptr()
        for name, value in tensors.items()
        if name in state and 0 < value.nbytes == value.untyped_storage().nbytes()
    }
    return {k: v for k, v in tensors.items() if v.untyped_storage().data_ptr() in loaded_addresses}


def _extract_tensors(state: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Split `state` into tensors by key, and the JSON encoding of every other entry."""
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}

    def encode(name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors[key := f"{name}#{len(tensors)}"] = value
            return {"tensor": key}
        if type(value) in (dict, OrderedDict):
            return {"dict": [[encode(name, k), encode(name, v)] for k, v in value.items()]}
        if type(value) in (list, tuple):
            return {type(value).__name__: [encode(name, item) for item in value]}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if type(value) is np.ndarray or isinstance(value, np.generic):
            with suppress(TypeError, ValueError):  # torch has no such dtype or byte order.
                tensor = torch.from_numpy(np.array(value, order="C"))
                return {"array" if type(value) is np.ndarray else "scalar": encode(name, tensor)}
        raise ModelError(
            f"cannot save state_dict()[{name!r}]: it holds a {type(value).__name__}. Use tensors, "
            "numeric NumPy arrays, numbers, strings, None, and lists, tuples or dicts of them"
        )

    return tensors, {k: encode(k, v) for k, v in state.items() if not isinstance(v, Tensor)}


def _decode(value: Any, pop_tensor: Callable[[str], Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return pop_tensor(content)
    if kind in ("array", "scalar"):
        array = _decode(content, pop_tensor).numpy()
        return array if kind == "array" else array[()]
    if kind == "dict":
        return {_decode(k, pop_tensor): _decode(v, pop_tensor) for k, v in content}
    return {"list": list, "tuple": tuple}[kind](_decode(item, pop_tensor) for item in content)
