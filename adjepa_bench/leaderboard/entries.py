"""Read entries: directories under `entries/` with a model card, results and rescoring records."""

import hashlib
import tomllib
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from adjepa_bench.errors import UsageError
from adjepa_bench.results.schema import (
    Count,
    Record,
    Result,
    Sha256,
    check_no_duplicates,
    read_record,
    read_result_files,
    read_text,
    validate_record,
)

CARD_FILE, RESCORED_FILE = "card.json", "rescored.json"
_BIDI_OVERRIDES = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"


def _normalize_line(text: str) -> str:
    """Compose accents and collapse whitespace, so that equivalent names are equal."""
    text = " ".join(unicodedata.normalize("NFC", text).split())
    if any(unicodedata.category(c) in ("Cc", "Cs") or c in _BIDI_OVERRIDES for c in text):
        raise ValueError("control characters are not allowed")
    return text


def _validate_non_empty(text: str) -> str:
    if not text:
        raise ValueError("must not be empty")
    return text


def _validate_url(text: str) -> str:
    if text and (" " in text or not text.lower().startswith(("https://", "http://"))):
        raise ValueError("must be empty, or begin with https:// or http:// and have no spaces")
    return text


Line = Annotated[str, Field(max_length=500), AfterValidator(_normalize_line)]
NonEmptyLine = Annotated[Line, AfterValidator(_validate_non_empty)]


class Card(Record):
    """The model description that a submitter writes in `card.toml`."""

    name: Annotated[NonEmptyLine, Field(max_length=80)]
    authors: Annotated[
        list[NonEmptyLine],
        Field(min_length=1, max_length=200),
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    ]
    link: Annotated[Line, AfterValidator(_validate_url)] = ""
    source_revision: NonEmptyLine
    uses_reward: bool
    outside_data: Line  # empty if none
    weights: NonEmptyLine  # where the weights can be downloaded


class StoredCard(Card):
    """The contents of `card.json`."""

    schema_version: Literal[1] = 1
    weights_sha256: dict[str, Sha256]  # by result file name


class RescoringRecord(Record):
    """The evidence that one result was reproduced from its weights."""

    result_sha256: Sha256
    overall: float | None
    fresh_seed: Count
    fresh_overall: float | None


class RescoringRecords(Record):
    """The contents of `rescored.json`."""

    schema_version: Literal[1] = 1
    results: dict[str, RescoringRecord] = Field(default_factory=dict)  # by result file name


def hash_result(result: Result) -> str:
    """Return the SHA-256 of the fields that `result`'s file holds.

    The hash depends neither on the file's line endings, which a checkout on Windows changes, nor
    on fields that were added to the schema after the file was written.
    """
    return hashlib.sha256(result.model_dump_json(exclude_unset=True).encode()).hexdigest()


@dataclass(frozen=True)
class Entry:
    """One model's submission. It may hold results of several protocols and budgets."""

    directory: Path
    card: StoredCard
    results: dict[str, Result]  # by file name
    rescoring_records: dict[str, RescoringRecord]  # by file name

    def is_verified(self, file_name: str) -> bool:
        """Return whether the result in `file_name` was rescored and is unchanged since."""
        record = self.rescoring_records.get(file_name)
        return record is not None and record.result_sha256 == hash_result(self.results[file_name])


def read_card(path: Path) -> Card:
    """Read a `card.toml` file.

    Raises:
        UsageError: If the file is not valid TOML or a field is invalid.
    """
    try:
        content: Any = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: not valid TOML: {error}") from error
    return validate_record(Card, content, path)


def read_entry(directory: Path) -> Entry:
    """Read the entry in `directory`.

    Raises:
        UsageError: If a file is invalid or unexpected, a cell appears twice or there is no result.
    """
    card_path, rescored_path = directory / CARD_FILE, directory / RESCORED_FILE
    card = read_record(StoredCard, card_path)
    results = dict(read_result_files([directory]))
    check_no_duplicates(results.items())
    for path in directory.rglob("*.json"):
        if path not in (*results, card_path, rescored_path):
            raise UsageError(f"{path}: not a file that `submit` writes")
    if not results:
        raise UsageError(f"{directory} contains no result file")
    records = read_record(RescoringRecords, rescored_path).results if rescored_path.exists() else {}
    results_by_name = {path.relative_to(directory).as_posix(): r for path, r in results.items()}
    return Entry(directory, card, results_by_name, records)


def list_entry_directories(path: Path) -> list[Path]:
    """Return `[path]` if it is an entry, or else the entries of the leaderboards directory `path`.

    Raises:
        UsageError: If there is no entry.
    """
    if (path / CARD_FILE).exists():
        return [path]
    directories = sorted(child for child in (path / "entries").glob("[!.]*") if child.is_dir())
    if not directories:
        raise UsageError(f"{path} contains no entry. `adjepa-bench submit` creates one")
    return directories


def read_entries(*paths: Path) -> list[Entry]:
    """Read each entry once. A path is an entry's directory or a leaderboards directory.

    Raises:
        UsageError: If an entry is invalid, or two have the same name.
    """
    directories = {d.resolve(): d for path in paths for d in list_entry_directories(path)}
    entries: dict[str, Entry] = {}
    for entry in map(read_entry, directories.values()):
        if (first := entries.setdefault(entry.card.name.casefold(), entry)) is not entry:
            raise UsageError(f"{entry.directory / CARD_FILE}: name: duplicate of {first.directory}")
    return list(entries.values())
