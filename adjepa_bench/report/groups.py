"""Group results that differ only in their seed, and name what sets each group apart."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from adjepa_bench.protocol import CONTROLS, PROTOCOL_VERSION
from adjepa_bench.report.settings import (
    HASH_LENGTH,
    Settings,
    flatten_settings,
    format_task,
    get_data_settings,
    get_default_settings,
    make_key,
)
from adjepa_bench.results.schema import Result, split_budget_name
from adjepa_bench.results.statistics import Interval, compute_mean, compute_student_interval
from adjepa_bench.results.versions import get_task_version
from adjepa_bench.utils.text import escape_control_characters

IntervalFunction = Callable[[Sequence[float]], Interval | None]


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds, with its 95% interval if there are several."""

    mean: float
    interval: Interval | None


@dataclass(frozen=True, eq=False)
class SeedGroup:
    """Results of one model on one task that differ only in their seed, which is unique.

    Attributes:
        results: At least one.
        name: The model's display name, without its settings.
        code: A hash or version of the model's code.
        precision: Of training; None if nothing was trained.
        variant: What else distinguishes it from groups with the same settings.
        interval_function: Computes the interval of a mean from one value per seed.
    """

    results: list[Result]
    name: str
    code: str = ""
    precision: str | None = None
    variant: tuple[str, ...] = ()
    interval_function: IntervalFunction = field(default=compute_student_interval, repr=False)

    @property
    def first(self) -> Result:
        return self.results[0]

    @property
    def is_control(self) -> bool:
        return self.first.model in CONTROLS

    @cached_property
    def settings(self) -> Settings:
        """Every setting of the data and of the model, with the defaults."""
        config = self.first.config | self.first.config_changes
        return get_data_settings(self.first) | flatten_settings(config, "model.")

    @cached_property
    def data_keys(self) -> dict[str, Hashable]:
        """`make_key` of each setting that is not the model's."""
        return {n: make_key(v) for n, v in self.settings.items() if not n.startswith("model.")}

    def estimate(self, values: Sequence[float | None]) -> Estimate | None:
        """Return the estimate from one value per seed, or None if any is None."""
        if (mean := compute_mean(values)) is None:
            return None
        return Estimate(mean, self.interval_function([v for v in values if v is not None]))

    def estimate_score(self, score: str) -> Estimate | None:
        return self.estimate([result.scores.get(score) for result in self.results])


@dataclass(frozen=True)
class TaskGroup:
    """The models that were scored on the same task, settings, budget and protocol."""

    task: str  # display text, with any changed settings
    budget: str  # display text
    groups: dict[str, SeedGroup]  # by label

    @property
    def title(self) -> str:
        return f"{self.task}, {self.budget}"

    @property
    def results(self) -> list[Result]:
        return [result for group in self.groups.values() for result in group.results]


def split_by[T](items: Iterable[T], get_key: Callable[[T], Hashable]) -> list[list[T]]:
    """Return the lists of items that have equal keys, in order of first occurrence."""
    lists = defaultdict(list)
    for item in items:
        lists[get_key(item)].append(item)
    return list(lists.values())


def group_results(results: Iterable[Result]) -> list[TaskGroup]:
    """Group `results` by task, and then by model, in order of first occurrence.

    Copies of one result, such as the controls of two output directories, count once.
    """
    results_by_task = split_by(results, _get_task_key)
    firsts = [task_results[0] for task_results in results_by_task]
    names = _format_tasks([(r.task, r.task_options, get_task_version(r)) for r in firsts])
    eval_names = _format_tasks(
        [(r.eval_task or "", r.eval_task_options, r.eval_task_version or 1) for r in firsts]
    )
    task_groups = []
    for task_results, name, eval_name in zip(results_by_task, names, eval_names, strict=True):
        groups = [
            group
            for model_results in split_by(task_results, _get_model_key)
            for group in _split_variants(model_results)
        ]
        labels = add_distinguishing_notes([group.first.label for group in groups], groups)
        task = f"{name}, scored on {eval_name}" if eval_name else name
        groups_by_label = dict(zip(labels, groups, strict=True))
        task_groups.append(TaskGroup(task, format_budget(task_results[0]), groups_by_label))
    return task_groups


def list_seed_groups(task_groups: Iterable[TaskGroup]) -> list[SeedGroup]:
    return [group for task_group in task_groups for group in task_group.groups.values()]


def list_labels(task_groups: Iterable[TaskGroup]) -> dict[str, bool]:
    """Return whether each model's label is a control's, with the controls last."""
    items = [(label, g.is_control) for task in task_groups for label, g in task.groups.items()]
    return dict(sorted(items, key=lambda item: item[1]))


def add_distinguishing_notes(labels: list[str], groups: Sequence[SeedGroup]) -> list[str]:
    """Return unique labels, with the code and precision of `groups` where those differ."""
    codes = defaultdict(set)
    for label, group in zip(labels, groups, strict=True):
        codes[label].add(group.code)
    has_mixed_precision = len({group.precision for group in groups} - {None}) > 1
    counts: Counter[str] = Counter()
    unique_labels = []
    for label, group in zip(labels, groups, strict=True):
        notes = [f"code {group.code[:HASH_LENGTH]}"] * (len(codes[label]) > 1)
        notes += group.variant
        notes += [group.precision] if has_mixed_precision and group.precision else []
        label = escape_control_characters(f"{label} [{', '.join(notes)}]" if notes else label)
        counts[label] += 1
        unique_labels.append(label if counts[label] == 1 else f"{label} #{counts[label]}")
    return unique_labels


def format_budget(result: Result, with_batches: bool = True) -> str:
    """Return the budget as display text, after the protocol if that is not the current one."""
    is_current = result.protocol_version == PROTOCOL_VERSION
    budget = result.budget if with_batches else split_budget_name(result.budget)[0]
    return f"protocol {result.protocol_version}, " * (not is_current) + f"{budget} budget"


def _get_task_key(result: Result) -> Hashable:
    versions = get_task_version(result), result.eval_task_version, result.protocol_version
    return result.task_key, result.budget, versions


def _get_model_key(result: Result) -> Hashable:
    changes = json.dumps(result.config_changes, sort_keys=True)
    return result.label, changes, result.model_source, result.training_precision


def _format_tasks(tasks: list[tuple[str, Settings, int]]) -> list[str]:
    """Return a name for each (id, options, version).

    It has the options that are not the defaults, and whatever differs between tasks of one id.
    """
    id_counts = Counter(task_id for task_id, _, _ in tasks)
    version_counts = Counter((task_id, version) for task_id, _, version in tasks)
    option_counts = Counter(
        (task_id, name, make_key(value))
        for task_id, options, _ in tasks
        for name, value in options.items()
    )
    names = []
    for task_id, options, version in tasks:
        # A user's environment always has a `source`.
        defaults = get_default_settings(task_id) | {"source": options.get("source")}
        shown = {
            name: value
            for name, value in options.items()
            if value != defaults.get(name)
            or option_counts[task_id, name, make_key(value)] < id_counts[task_id]
        }
        has_other_versions = version_counts[task_id, version] < id_counts[task_id]
        names.append(format_task(task_id, shown) + f", task version {version}" * has_other_versions)
    return names


def _split_variants(results: list[Result]) -> list[SeedGroup]:
    """Split the results of one model's code by behavior, and so that no seed occurs twice."""
    behaviors: list[list[Result]] = []
    for result in results:
        if matching := next((b for b in behaviors if _has_same_behavior(b[0], result)), None):
            matching.append(result)
        else:
            behaviors.append([result])
    first = results[0]
    name = escape_control_characters(first.model) + " (frozen)" * (
        first.training.loop == "elsewhere"
    )
    base = SeedGroup([], name, first.model_source, first.training_precision)
    return [
        replace(base, results=seeds, variant=(f"behavior {index}",) * (len(behaviors) > 1) + notes)
        for index, behavior in enumerate(behaviors, start=1)
        for notes, seeds in _split_repeats(behavior).items()
    ]


def _has_same_behavior(result: Result, other: Result) -> bool:
    # One source can have several behaviors, for example if it reads an edited YAML file.
    behavior, other_behavior = result.model_behavior, other.model_behavior
    if behavior and other_behavior and not behavior.matches(other_behavior):
        return False
    return all(other.config.get(name, value) == value for name, value in result.config.items())


def _split_repeats(results: list[Result]) -> dict[tuple[str, ...], list[Result]]:
    copies = split_by(
        results, lambda r: (r.seed, r.weights_sha256, r.data_fingerprint, r.eval_data_fingerprint)
    )
    results_by_seed = split_by((same[0] for same in copies), lambda result: result.seed)
    if len(copies) == len(results_by_seed):
        return {(): [same[0] for same in copies]}
    repeats: dict[tuple[str, ...], list[Result]] = defaultdict(list)
    for seed_results in results_by_seed:
        for index, result in enumerate(seed_results, start=1):
            is_frozen = result.training.loop == "elsewhere"
            note = f"weights {result.weights_sha256[:HASH_LENGTH]}" if is_frozen else f"run {index}"
            repeats[(note,)].append(result)
    return repeats
