"""Rank entries on boards. Results of different budgets or protocols never share a board."""

from collections import Counter
from dataclasses import dataclass, field, replace
from statistics import fmean

from adjepa_bench.leaderboard.entries import Card, Entry
from adjepa_bench.leaderboard.protocols import RULES_BY_PROTOCOL
from adjepa_bench.protocol import LEADERBOARD_SEEDS
from adjepa_bench.results.schema import Result
from adjepa_bench.results.score_specs import SCORE_SPECS
from adjepa_bench.results.statistics import (
    Interval,
    compute_bootstrap_interval,
    compute_student_interval,
)
from adjepa_bench.tasks.registry import SUITES, TASKS
from adjepa_bench.utils.text import escape_control_characters

_BUDGET_ORDER = ("quick", "paper", "smoke")
# The suites that combine several families. They have a board even while some tasks lack results.
BENCHMARK_SUITES = ("core", "hard")
_RANKING_SCORES = ("overall", "control")


@dataclass(frozen=True)
class ModelResults:
    """One configuration of one entry, under one protocol and budget."""

    name: str
    card: Card
    results: list[Result] = field(default_factory=list)
    unverified_tasks: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Row:
    """One model's means on one board."""

    name: str
    card: Card
    standing: str  # a rank such as "2" or "=2", or "provisional" or "control"
    value: float  # of the score by which the board ranks
    interval: Interval | None
    scores: dict[str, float | None]
    values_by_seed: dict[int, float]  # means over the board's tasks; empty if a cell is missing
    task_count: int
    seed_count: int  # the minimum over tasks
    parameter_range: tuple[int, int]  # minimum and maximum over tasks
    latent_size_range: tuple[int, int]
    train_seconds: float  # the mean over cells
    trained_on: str  # each device with its precision; empty if the harness trained nothing
    status: str
    notes: tuple[str, ...]
    results: list[Result]


@dataclass(frozen=True)
class Board:
    """One ranked table."""

    protocol: int
    budget: str
    scope: str  # a suite name or a task id
    is_suite: bool
    score: str  # by which the rows are ranked
    tasks: tuple[str, ...]
    rows: list[Row]

    @property
    def title(self) -> str:
        return f"{'Suite ' * self.is_suite}{self.scope}: {self.score}"


def build_boards(entries: list[Entry], protocol: int) -> list[Board]:
    """Build the boards of one protocol.

    Args:
        entries: Entries that satisfy the rules.
        protocol: Results of any other protocol version are ignored.

    Returns:
        The non-empty boards by budget, then by suite or task, then by ranking score.
    """
    scopes = {**SUITES, **{task: (task,) for task in TASKS}}
    boards = []
    for budget in _BUDGET_ORDER:
        models = [model for entry in entries for model in _group_results(entry, protocol, budget)]
        present_tasks = {result.task for model in models for result in model.results}
        for scope, scope_tasks in scopes.items():
            is_suite = scope in SUITES
            if is_suite and scope not in BENCHMARK_SUITES and not present_tasks >= set(scope_tasks):
                continue  # A partial suite's board would only repeat its tasks' boards.
            for score in _RANKING_SCORES:
                tasks = tuple(t for t in scope_tasks if score == "overall" or TASKS[t].goal)
                if rows := [row for model in models if (row := _build_row(model, tasks, score))]:
                    rows = _rank_rows(rows)
                    boards.append(Board(protocol, budget, scope, is_suite, score, tasks, rows))
    return boards


def _group_results(entry: Entry, protocol: int, budget: str) -> list[ModelResults]:
    models: dict[str, ModelResults] = {}
    for file_name, result in entry.results.items():
        if (result.protocol_version, result.budget) == (protocol, budget):
            name = entry.card.name + (f" ({result.variant})" if result.variant else "")
            model = models.setdefault(name, ModelResults(name, entry.card))
            model.results.append(result)
            if not entry.is_verified(file_name):
                model.unverified_tasks.add(result.task)
    return list(models.values())


def _group_values(results: list[Result], score: str) -> dict[str, dict[int, float]]:
    """Return the non-null values of `score` by task and seed."""
    values: dict[str, dict[int, float]] = {}
    for result in results:
        if (value := result.scores[score]) is not None:
            values.setdefault(result.task, {})[result.seed] = value
    return values


def _compute_task_mean(results: list[Result], score: str) -> float | None:
    """Return the mean, over the tasks to which `score` applies, of the mean over seeds."""
    values = _group_values(results, score)
    return fmean(fmean(by_seed.values()) for by_seed in values.values()) if values else None


def _describe_training_hardware(results: list[Result]) -> str:
    descriptions = {
        f"{result.hardware.device}, {result.training_precision}"
        for result in results
        if result.training_precision
    }
    return escape_control_characters("; ".join(sorted(descriptions)))


def _build_row(model: ModelResults, tasks: tuple[str, ...], score: str) -> Row | None:
    """Return a row whose `standing` is empty if it is to be ranked, or None if it has no value."""
    results = [result for result in model.results if result.task in tasks]
    if (value := _compute_task_mean(results, score)) is None:
        return None
    values = _group_values(results, score)
    is_complete = all(seed in values.get(task, ()) for task in tasks for seed in LEADERBOARD_SEEDS)
    is_control = results[0].model in RULES_BY_PROTOCOL[results[0].protocol_version].controls
    notes = {
        "provisional": is_control and not is_complete,  # A model's `standing` shows this.
        "reward": model.card.uses_reward,
        "outside data": model.card.outside_data,
        "trained elsewhere": any(result.training.loop == "elsewhere" for result in results),
        "collapsed": any(result.training.collapsed for result in results),
        "mixed precision": len({r.training_precision for r in results} - {None}) > 1,
    }
    parameter_counts = [result.parameters for result in results]
    latent_sizes = [result.latent_size for result in results]
    complete_seeds = LEADERBOARD_SEEDS if is_complete else ()
    return Row(
        name=escape_control_characters(model.name),
        card=model.card,
        standing="control" if is_control else "" if is_complete else "provisional",
        value=value,
        interval=compute_bootstrap_interval([list(v.values()) for v in values.values()]),
        scores={name: _compute_task_mean(results, name) for name in SCORE_SPECS},
        values_by_seed={s: fmean(values[task][s] for task in tasks) for s in complete_seeds},
        task_count=len(values),
        seed_count=min(map(len, values.values())),
        parameter_range=(min(parameter_counts), max(parameter_counts)),
        latent_size_range=(min(latent_sizes), max(latent_sizes)),
        train_seconds=fmean(result.seconds.train for result in results),
        trained_on=_describe_training_hardware(results),
        status="verified" if model.unverified_tasks.isdisjoint(tasks) else "self-reported",
        notes=tuple(note for note, applies in notes.items() if applies),
        results=results,
    )


def _is_significantly_better(row: Row, other: Row) -> bool:
    interval = compute_student_interval(
        [row.values_by_seed[seed] - other.values_by_seed[seed] for seed in LEADERBOARD_SEEDS]
    )
    return interval is not None and interval[0] > 0


def _rank_rows(rows: list[Row]) -> list[Row]:
    """Sort by mean. A row shares the rank above it unless that rank's best row is better."""
    # A mean that omits the hard tasks must not sort above one that includes them.
    rows = sorted(rows, key=lambda row: (-row.task_count, -row.value, row.name))
    complete_rows = [row for row in rows if not row.standing]
    ranks: list[int] = []
    for position, row in enumerate(complete_rows, start=1):
        is_tied = ranks and not _is_significantly_better(complete_rows[ranks[-1] - 1], row)
        ranks.append(ranks[-1] if is_tied else position)
    row_counts = Counter(ranks)
    ranked_rows = [
        replace(row, standing=f"{'=' * (row_counts[rank] > 1)}{rank}")
        for row, rank in zip(complete_rows, ranks, strict=True)
    ]
    return ranked_rows + [
        row for standing in ("provisional", "control") for row in rows if row.standing == standing
    ]
