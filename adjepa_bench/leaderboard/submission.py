"""Copy a model's results and its card into the leaderboards directory."""

from pathlib import Path

from adjepa_bench.errors import UsageError, make_unknown_name_error
from adjepa_bench.leaderboard.entries import CARD_FILE, Card, StoredCard, read_card
from adjepa_bench.leaderboard.rules import find_mixed_version_problems, find_result_problems
from adjepa_bench.protocol import CONTROLS, LEADERBOARD_SEEDS
from adjepa_bench.results.names import select_model_results
from adjepa_bench.results.schema import (
    RESULT_FILE,
    Result,
    check_no_duplicates,
    list_result_files,
    read_record,
    split_budget_name,
)
from adjepa_bench.results.store import slugify
from adjepa_bench.tasks.registry import TASKS
from adjepa_bench.utils.files import ensure_writable_directory, write_atomic


def submit(
    stored: list[tuple[Path, Result]],
    card_file: Path,
    leaderboards: Path,
    model: str | None = None,
    budget: str | None = None,
    replace: bool = False,
) -> tuple[Path, int, int]:
    """Create or extend a leaderboard entry.

    Args:
        stored: Results of any models, each with its file.
        card_file: The model card, in TOML.
        leaderboards: The directory that holds `entries/`.
        model: The model as `run` takes it or labels it. Default: the only one among the results.
        budget: Default: every budget, but `smoke` only if there is no other.
        replace: Replace the entry's results of the same cells, and the provenance in its card.

    Returns:
        The entry's directory, the number of results copied, and the number that were left out
        for their seed, budget, protocol, task settings or evaluation task.

    Raises:
        UsageError: A result breaks a rule, or the entry has other authors. Nothing is written.
    """
    card = read_card(card_file)
    selected, excluded_count = _select_results(stored, model, budget)
    check_no_duplicates(selected)
    for path, result in selected:
        for problem in find_result_problems(result, card):
            raise UsageError(f"{path}: {problem}")

    directory = leaderboards / "entries" / slugify(card.name.casefold())
    old_paths = list_result_files(directory) if directory.exists() else []
    old = {path.name: read_record(Result, path) for path in old_paths}
    new = {_get_file_name(result): result for _, result in selected}
    if (directory / CARD_FILE).exists():
        _check_card_changes(directory, card, replace)
    for name in sorted(old.keys() & new.keys()):
        if old[name].model_dump() == new[name].model_dump():
            new[name] = old[name]  # Its rescoring record hashes the fields that its file has.
        elif not replace:
            raise UsageError(
                f"{directory / name}: duplicate cell, with other contents. Pass --replace to "
                "change it"
            )
    results = dict(sorted((old | new).items()))
    for problem in find_mixed_version_problems(list(results.values())):
        raise UsageError(f"{directory}: {problem}. Run them all again, or remove the old ones")

    ensure_writable_directory(directory)
    for name, result in new.items():
        if result is not old.get(name):
            write_atomic(directory / name, result.to_json())
    hashes = {name: result.weights_sha256 for name, result in results.items()}
    stored_card = StoredCard(**card.model_dump(), weights_sha256=hashes)
    write_atomic(directory / CARD_FILE, stored_card.model_dump_json(indent=1) + "\n")
    return directory, len(new), excluded_count


def _get_file_name(result: Result) -> str:
    stem = slugify(f"{result.task}-{result.budget}-seed{result.seed}", result.variant)
    protocol = f".protocol{result.protocol_version}" if result.protocol_version > 1 else ""
    return f"{stem}{protocol}.{RESULT_FILE}"


def _select_results(
    stored: list[tuple[Path, Result]], model: str | None, budget: str | None
) -> tuple[list[tuple[Path, Result]], int]:
    """Return one model's results of its newest protocol, and the number of its other results."""
    labels = list(dict.fromkeys(result.label for _, result in stored))
    if model is None:
        candidates = [label for label in labels if label not in CONTROLS] or labels
        if len(candidates) != 1:
            raise UsageError(
                f"found results of {candidates or 'no model'}. Choose one with --model"
            )
        model = candidates[0]
        own = [(path, result) for path, result in stored if result.label == model]
    elif not (own := select_model_results(model, stored)):
        raise make_unknown_name_error("model among the results:", model, labels)
    # If no result is standard, the rules report why.
    standard = [(path, result) for path, result in own if _has_standard_settings(result)] or own
    budgets = {budget} if budget else {r.budget for _, r in standard} - {"smoke"} or {"smoke"}
    eligible = [(p, r) for p, r in standard if r.seed in LEADERBOARD_SEEDS and r.budget in budgets]
    if not eligible:
        raise UsageError(
            f"{model} has no {' or '.join(budgets)} result with a seed in {LEADERBOARD_SEEDS}"
        )
    protocol = max(result.protocol_version for _, result in eligible)
    selected = [(path, result) for path, result in eligible if result.protocol_version == protocol]
    return selected, len(own) - len(selected)


def _has_standard_settings(result: Result) -> bool:
    task = TASKS.get(result.task)
    has_changed_task = task is not None and result.task_options != task.standard_options
    return not (has_changed_task or result.eval_task or split_budget_name(result.budget)[1])


def _check_card_changes(directory: Path, card: Card, replace: bool) -> None:
    old_card = read_record(StoredCard, directory / CARD_FILE)
    if old_card.authors != card.authors:
        raise UsageError(
            f"{directory} belongs to other authors, {old_card.authors}. Choose another name. If "
            f"the entry is yours, edit authors in its {CARD_FILE} first"
        )
    # These describe the results that the entry already has.
    for name in ("source_revision", "uses_reward", "outside_data", "weights"):
        if not replace and getattr(old_card, name) != getattr(card, name):
            raise UsageError(
                f"{directory / CARD_FILE}: {name} is {getattr(old_card, name)!r}, not "
                f"{getattr(card, name)!r}. Pass --replace to change it for all of its results"
            )
