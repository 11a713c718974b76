"""Build dataclasses from users' values."""

import dataclasses
import reprlib
from collections.abc import Mapping
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from adjepa_bench.errors import UsageError, make_unknown_name_error


def validate_dataclass(schema: Any, values: Mapping[str, Any], kind: str, prefix: str = "") -> Any:
    """Return `schema(**values)`, with each value validated against its annotation.

    Args:
        schema: A dataclass.
        values: Values by field name.
        kind: What the error for an unknown name calls a field.
        prefix: What the other errors write before a field's name.

    Raises:
        UsageError: A name is unknown, a value is invalid, or a field has no default.
    """
    field_names = [field.name for field in dataclasses.fields(schema)]
    for name in values:
        if name not in field_names:
            raise make_unknown_name_error(kind, name, field_names)
    try:
        return TypeAdapter(schema).validate_python(dict(values))
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(filter(None, [prefix, *map(str, first["loc"][:1])]))
        if first["type"] == "missing":
            raise UsageError(f"{field} needs a default value") from error
        found = f" (found {reprlib.repr(first['input'])})" if first["loc"] else ""
        raise UsageError(f"{field}: {first['msg'].removeprefix('Value error, ')}{found}") from error
    except PydanticUserError as error:
        raise UsageError(f"{prefix} may hold only JSON values: numbers, strings, lists") from error
