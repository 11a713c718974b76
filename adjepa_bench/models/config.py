"""Convert a model's `Config` dataclass to and from JSON values."""

import json
from collections.abc import Mapping
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import to_json

from adjepa_bench.errors import UsageError
from adjepa_bench.utils.hashing import hash_json
from adjepa_bench.utils.validation import validate_dataclass

REDACTED_PATH_PREFIX = "local-path-"


def validate_config_changes(config: Any) -> dict[str, Any]:
    """Return the `config` argument as a dict. Raise `UsageError` unless it is a mapping or None."""
    if config is not None and not isinstance(config, Mapping):
        raise UsageError(
            "config must be a dict of changes to the model's Config, such as {'latent_dim': 32}, "
            f"not a {type(config).__name__}. Make one call for each configuration"
        )
    return dict(config or {})


def build_config(model_class: Any, changes: dict[str, Any]) -> Any:
    """Return `model_class.Config` with `changes`. Raise `UsageError` for an invalid change."""
    schema, name = model_class.Config, f"{model_class.__name__}.Config"
    if "__dataclass_fields__" not in vars(schema):
        raise UsageError(f"{name} needs the @dataclass decorator")
    return validate_dataclass(schema, validate_config_changes(changes), f"{name} field", name)


def serialize_config(config: Any) -> dict[str, Any]:
    """Return every field of `config` as a JSON value."""
    values = TypeAdapter(type(config)).dump_python(config, mode="python")
    # JSON has no infinity, but pydantic parses "Infinity" as one.
    return json.loads(to_json(values, inf_nan_mode="strings"))


def get_config_changes(model_class: Any, config: Any) -> dict[str, Any]:
    """Return the fields of `config` that differ from the defaults, as JSON values."""
    defaults = serialize_config(build_config(model_class, {}))
    return {key: value for key, value in serialize_config(config).items() if value != defaults[key]}


def redact_paths(value: Any) -> Any:
    """Replace each absolute path in `value` with a hash, since a path can contain a user name."""
    if isinstance(value, dict):
        return {key: redact_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_paths(item) for item in value]
    if isinstance(value, str) and any(
        path_type(value).is_absolute() for path_type in (PurePosixPath, PureWindowsPath)
    ):
        return REDACTED_PATH_PREFIX + hash_json(value)
    return value
