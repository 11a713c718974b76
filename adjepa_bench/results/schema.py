"""The result file: one JSON document for each cell."""

import json
import math
import re
import reprlib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
    model_validator,
)

from adjepa_bench.errors import UsageError
from adjepa_bench.protocol import MAX_SEED, BudgetName
from adjepa_bench.results.score_specs import get_score_spec
from adjepa_bench.utils.text import escape_control_characters

SCHEMA_VERSION = 2
MAX_FILE_BYTES = 2**20
RESULT_FILE, WEIGHTS_FILE, CURVE_FILE = "result.json", "weights.safetensors", "curve.csv"
MAX_BATCH_COUNT = 10**9 - 1
_BUDGET_PATTERN = rf"^({'|'.join(get_args(BudgetName))})(?:-([1-9][0-9]{{0,8}}))?$"

Name = Annotated[str, Field(min_length=1, max_length=300)]
Count = Annotated[int, Field(ge=0, le=2**63)]
Seconds = Annotated[float, Field(ge=0)]
Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


_SCHEMA_2_FIELDS = (
    "factor_scores",
    "scoring",
    "model_version",
    "model_behavior",
    "task_version",
    "training_hardware",
    "eval_task",
    "eval_task_options",
    "eval_task_version",
    "eval_data_fingerprint",
)


def join_budget_name(name: str, batch_count: int | None) -> str:
    """Return `Result.budget`: `name`, or a name such as `quick-500` for a number of one's own."""
    if batch_count is not None and not 1 <= batch_count <= MAX_BATCH_COUNT:
        raise UsageError(f"batches must be from 1 to {MAX_BATCH_COUNT}, not {batch_count}")
    return name if batch_count is None else f"{name}-{batch_count}"


def split_budget_name(budget: str) -> tuple[str, int | None]:
    """Return the arguments of `join_budget_name` that give `budget`."""
    match = re.fullmatch(_BUDGET_PATTERN, str(budget))
    return (match[1], int(match[2])) if match and match[2] else (budget, None)


def format_settings(name: str, settings: dict[str, Any]) -> str:
    """Return `name`, followed by any `settings` in parentheses."""
    text = ", ".join(f"{key}={value}" for key, value in sorted(settings.items()))
    return f"{name} ({text})" if text else name


class Record(BaseModel):
    """An immutable JSON object that is validated strictly."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, frozen=True)


class Training(Record):
    loop: Literal["shared", "own", "none", "elsewhere"]
    batches: Count = 0
    selected_step: Count | None = None
    collapsed: bool | None = None


class Timing(Record):
    train: Seconds
    score: Seconds


class Hardware(Record):
    cpu: str
    device: str
    threads: Count
    precision: Literal["float32", "bfloat16"]


class FactorScores(Record):
    """Null where the factor is constant, or where no action changes it."""

    sight: float | None
    effect: float | None


class Scoring(Record):
    decoder_actions: Literal["resampled", "inferred"]  # with which the decoder was fitted
    effect_horizons: list[Count]  # over which `effect` is the mean


class ModelBehavior(Record):
    """A digest of a freshly built model on a seeded batch.

    Floats are stored unhashed and compared with a tolerance, since CPUs round differently.
    """

    structure: Name  # a hash of the weights' shapes and of the training attributes
    outputs: dict[str, float]  # summaries of the weights, the outputs and the loss terms
    tolerance: Annotated[float, Field(ge=0, le=0.1)]  # relative

    def matches(self, other: ModelBehavior) -> bool:
        """Return whether both digests can be of the same model."""
        return self.structure == other.structure and all(
            math.isclose(
                value, other.outputs[name], rel_tol=self.tolerance, abs_tol=self.tolerance / 100
            )
            for name, value in self.outputs.items()
            if name in other.outputs
        )


class _StoredScores(dict[str, float | None]):
    """A score that a stored result lacks reads as None."""

    def __missing__(self, name: str) -> None:
        if get_score_spec(name) is None:
            raise KeyError(name)


class Result(Record):
    """The scores of one cell, and the identity of the model and the data that produced them."""

    schema_version: Literal[1, 2] = 2
    protocol_version: Count
    model: Name
    task: Name
    budget: Annotated[str, Field(pattern=_BUDGET_PATTERN)]  # see `join_budget_name`
    seed: Annotated[int, Field(ge=0, le=MAX_SEED)]
    scores: Annotated[dict[str, float | None], AfterValidator(_StoredScores)]
    reasons: dict[str, str]  # why each null score is null
    config: dict[str, JsonValue]
    config_changes: dict[str, JsonValue]  # the part of `config` that is not the default
    task_options: dict[str, JsonValue]
    model_source: (
        Name  # "v1" for `model_version` 1, or a hash of the code of a model without a version
    )
    data_fingerprint: Name
    weights_sha256: Sha256
    uses_reward: bool
    parameters: Count
    latent_size: Count
    training: Training
    seconds: Timing
    hardware: Hardware
    versions: dict[str, str]
    # Schema 1 lacks the fields below.
    factor_scores: dict[str, FactorScores] = Field(default_factory=dict)  # by factor name
    scoring: Scoring | None = None
    model_version: Count | None = None  # of a registered model that declares one
    model_behavior: ModelBehavior | None = None  # of any other model that `run` built
    task_version: Count | None = None  # of a built-in task
    # Set if stored weights were scored later. `hardware.precision` is always that of training.
    training_hardware: Hardware | None = None
    # Set if the model was scored on another task. `task` is then the task of training.
    eval_task: Name | None = None
    eval_task_options: dict[str, JsonValue] = Field(default_factory=dict)
    eval_task_version: Count | None = None
    eval_data_fingerprint: Name | None = None

    @model_validator(mode="after")
    def _check_fields_belong_to_schema(self) -> Self:
        for name in _SCHEMA_2_FIELDS:
            if self.schema_version == 1 and getattr(self, name) not in (None, {}):
                raise ValueError(f"{name} is not a field of schema_version 1")
        return self

    @model_serializer(mode="wrap")
    def _serialize_own_schema(self, serialize: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        # Leaderboard entries hold hashes of this JSON. A return annotation would replace the
        # generated JSON schema.
        omitted = _SCHEMA_2_FIELDS if self.schema_version == 1 else ()
        return {name: value for name, value in serialize(self).items() if name not in omitted}

    @model_validator(mode="after")
    def _check_null_scores_have_reasons(self) -> Self:
        for name in self.scores:
            if (self.scores[name] is None) != (name in self.reasons):
                raise ValueError(f"scores.{name} must have either a value or an entry in reasons")
        return self

    @property
    def variant(self) -> str:
        """The differences from the model's defaults, as text; empty if there are none."""
        notes = [f"{name}={value}" for name, value in sorted(self.config_changes.items())]
        notes += ["frozen"] * (self.training.loop == "elsewhere")
        return escape_control_characters(", ".join(notes))

    @property
    def label(self) -> str:
        """The model's name, followed by `variant` in parentheses."""
        name = escape_control_characters(self.model)
        return f"{name} ({self.variant})" if self.variant else name

    @property
    def task_key(self) -> tuple[str, ...]:
        """Equal for results of the same training task and evaluation task, with their settings."""
        options = json.dumps([self.task_options, self.eval_task_options], sort_keys=True)
        return self.task, self.eval_task or "", options

    @property
    def training_precision(self) -> str | None:
        """The precision of training; None if the harness trained nothing."""
        return self.hardware.precision if self.training.batches else None

    def to_json(self) -> str:
        """Return the text of the result file."""
        return self.model_dump_json(indent=1) + "\n"


def read_text(path: Path) -> str:
    """Read a UTF-8 file of at most `MAX_FILE_BYTES`. Raise `UsageError` for any other."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise UsageError(f"{path}: larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}: not UTF-8 text. Save it as UTF-8") from error


def validate_record[R: BaseModel](schema: type[R], content: Any, source: object) -> R:
    """Return `content` as a `schema`. Raise `UsageError` with `source` and the invalid field."""
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        message = first["msg"].removeprefix("Value error, ")
        found = (
            "" if isinstance(first["input"], dict) else f" (found {reprlib.repr(first['input'])})"
        )
        raise UsageError(f"{source}: {field}{': ' * bool(field)}{message}{found}") from error


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"the field {name!r} appears twice")
        found[name] = value
    return found


def read_record[R: BaseModel](schema: type[R], path: Path) -> R:
    """Read the JSON file `path` as a `schema`. Raise `UsageError` if it is invalid."""
    text = read_text(path)
    try:
        content = json.loads(text, object_pairs_hook=_reject_duplicate_keys)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: not valid JSON: {error}") from error
    version = content.get("schema_version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > SCHEMA_VERSION:
        raise UsageError(
            f"{path}: schema_version {version} is newer than this adjepa-bench reads "
            f"({SCHEMA_VERSION}). Upgrade adjepa-bench"
        )
    return validate_record(schema, content, path)


def list_result_files(path: str | Path) -> list[Path]:
    """Return `path` if it is a file, else the result files below it outside hidden directories."""
    path = Path(path).expanduser()
    if not path.exists():
        raise UsageError(f"no such file or directory: {path}")
    if path.is_file():
        return [path]
    files = (file.relative_to(path) for file in path.rglob(f"*{RESULT_FILE}"))
    return sorted(path / file for file in files if not any(p.startswith(".") for p in file.parts))


def read_result_files(paths: Iterable[str | Path]) -> list[tuple[Path, Result]]:
    """Read each result once, from `paths` that are result files or directories that hold them."""
    files = dict.fromkeys(file for path in paths for file in list_result_files(path))
    return [(file, read_record(Result, file)) for file in files]


def read_results(path: str | Path) -> list[Result]:
    """Read stored results of any schema version.

    Args:
        path: A result file, or a directory to search. Hidden subdirectories are skipped.

    Returns:
        The results, sorted by file path.

    Raises:
        UsageError: `path` does not exist, or a result file is invalid.
    """
    return [result for _, result in read_result_files([path])]


def check_no_duplicates(results: Iterable[tuple[Path, Result]]) -> None:
    """Raise `UsageError` if two files hold results of the same cell and protocol."""
    paths: dict[tuple[Any, ...], Path] = {}
    for path, result in results:
        key = (result.label, result.task_key, result.budget, result.seed, result.protocol_version)
        if paths.setdefault(key, path) != path:
            raise UsageError(f"{path}: duplicate of {paths[key]} in model, task, budget and seed")
