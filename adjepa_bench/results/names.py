"""Give each model file its own name within an output directory.

`v1/model.py:Model` and `v2/model.py:Model` have the same default name. The output directory
records which file holds each name, as hashes, so that it contains no local path.
"""

import json
import os
from pathlib import Path

from pydantic import RootModel

from adjepa_bench.errors import UsageError
from adjepa_bench.results.schema import Result, read_record
from adjepa_bench.utils.files import write_atomic
from adjepa_bench.utils.hashing import hash_json
from adjepa_bench.utils.imports import split_reference
from adjepa_bench.utils.locks import acquire_lock

_NAMES_FILE = ".models.json"
_CELL_DEPTH = 3  # OUTPUT_DIRECTORY/MODEL/TASK/BUDGET-seedN

_Claims = dict[str, list[str]]  # the location keys of each name


def _read_claims(output_directory: Path) -> _Claims:
    path = output_directory / _NAMES_FILE
    return read_record(RootModel[_Claims], path).root if path.exists() else {}


def _get_location_keys(output_directory: Path, default_name: str, path: Path | None) -> list[str]:
    """Return hashes that each identify `path`, the most reliable first."""
    locations: list[object] = [path and str(path)]
    if path and path.anchor == output_directory.resolve().anchor:
        # This survives moving the project together with its output directory.
        locations.append(Path(os.path.relpath(path, output_directory.resolve())).as_posix())
    if path and path.exists():  # This survives moving the project alone.
        status = path.stat()
        locations.append([status.st_ino, status.st_size, status.st_mtime_ns])
    return [hash_json([default_name, location]) for location in locations]


def _find_claimed_name(claims: _Claims, keys: list[str]) -> str | None:
    return next((name for key in keys for name in claims if key in claims[name]), None)


def claim_model_name(output_directory: Path, default_name: str, path: Path | None) -> str:
    """Return the name of a model's results in `output_directory`, and reserve it for `path`.

    Args:
        output_directory: An existing directory.
        default_name: The name to use unless another file holds it.
        path: The model's file, or None for a class from a library or a notebook.
    """
    keys = _get_location_keys(output_directory, default_name, path)
    (work_directory := output_directory / ".work").mkdir(exist_ok=True)
    with acquire_lock(work_directory / "models.lock", f"the model names of {output_directory}"):
        claims = _read_claims(output_directory)
        candidates = [default_name, _qualify_name(default_name, path), f"{default_name}@{keys[0]}"]
        name = _find_claimed_name(claims, keys) or next(
            (candidate for candidate in candidates if candidate not in claims),
            f"{default_name}@{len(claims)}",
        )
        if claims.get(name) != keys:
            write_atomic(
                output_directory / _NAMES_FILE, json.dumps(claims | {name: keys}, indent=1)
            )
    return name


def _qualify_name(default_name: str, path: Path | None) -> str:
    """Prefix the path below the working directory, unless that can contain a user name."""
    if not path or not path.is_relative_to(Path.cwd()) or Path.cwd() in Path.home().parents:
        return default_name
    return f"{path.relative_to(Path.cwd()).as_posix()}:{default_name.rpartition(':')[2]}"


def select_model_results(
    model: str, results: list[tuple[Path, Result]]
) -> list[tuple[Path, Result]]:
    """Select the results of one model.

    Args:
        model: A `Result.label`, in which `path/to/file.py:Class` may replace the model's name.
        results: Results with their files' paths.

    Raises:
        UsageError: The only results of that name are those of another file.
    """
    head, separator, tail = model.partition(".py:")
    if not separator:
        return [(path, result) for path, result in results if result.label == model]
    class_name, *variant = tail.partition(" (")
    model_path = Path(split_reference(f"{head}.py:{class_name}")[0])
    default_name = f"{model_path.name}:{class_name}"
    labels: dict[Path, set[str]] = {}  # by output directory
    selected = []
    for path, result in results:
        directory = Path(os.path.normpath(path.resolve().parent / ("../" * _CELL_DEPTH)))
        if directory not in labels:
            claims = _read_claims(directory)
            keys = _get_location_keys(directory, default_name, model_path)
            if name := _find_claimed_name(claims, keys):
                labels[directory] = {name + "".join(variant)}
            else:  # Match by name, unless that selects the results of another existing file.
                names = {default_name, f"{head}.py:{class_name}"}
                if model_path.exists() or model_path.name != f"{head}.py":
                    names -= {default_name} & claims.keys()
                labels[directory] = {name + "".join(variant) for name in names}
        if result.label in labels[directory]:
            selected.append((path, result))
    if not selected and any(r.label == default_name + "".join(variant) for _, r in results):
        raise UsageError(
            f"{model} has no results: those named {default_name} are of another file. "
            "Give that file's path, or the directory of its results"
        )
    return selected
