"""Find the settings that vary among results, and summarize a score along each."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from adjepa_bench.errors import make_unknown_name_error
from adjepa_bench.report.groups import (
    Estimate,
    SeedGroup,
    add_distinguishing_notes,
    format_budget,
    split_by,
)
from adjepa_bench.report.settings import (
    DISTRACTOR_SETTINGS,
    Settings,
    flatten_settings,
    format_changes,
    format_task,
    get_default_settings,
    get_registered_settings,
    get_task_stem,
    is_number,
    list_changed_settings,
    make_key,
)
from adjepa_bench.results.score_specs import get_score_spec

# A ratio to a smaller score is noise: this is the most `overall` that a null control may reach.
MIN_REFERENCE_SCORE = 0.05
# Hashes that identify code, and that also change with the settings under each prefix.
_SOURCE_SETTINGS = {
    "task.source": "task.",
    "task.policy_source": "task.policy",
    "eval.source": "eval.",
}


@dataclass(frozen=True)
class Curve:
    """One model along a setting.

    Attributes:
        label: Unique within its sweep.
        points: Each value of the setting with its results, in the order of `Sweep.values`.
        is_constant: The model has no value of the setting, so its one point applies to all.
    """

    label: str
    points: list[tuple[Any, SeedGroup]]
    is_constant: bool = False

    @property
    def is_control(self) -> bool:
        return self.points[0][1].is_control


@dataclass(frozen=True)
class Sweep:
    """The curves along one setting, with all other settings of the data equal."""

    setting: str
    task: str  # display text, with any other changed settings
    budget: str  # display text
    values: list[Any]
    curves: list[Curve]  # The controls are last.

    @property
    def is_numeric(self) -> bool:
        return all(map(is_number, self.values))

    @property
    def is_distractor(self) -> bool:
        return self.is_numeric and _is_distractor(self.setting)


@dataclass(frozen=True)
class Robustness:
    """How a score holds up from the distractor strength `start` to `end`.

    Attributes:
        area: Under the curve, divided by `end - start`, so that a constant score is its own area.
        half_point: The strength at which the mean first falls to half of its value at `start`.
        stays_above_half: There is no `half_point` up to `end`. If this is false too, the score at
            `start` is at most `MIN_REFERENCE_SCORE`.
    """

    start: float
    end: float
    area: Estimate
    half_point: float | None
    stays_above_half: bool


def find_sweeps(groups: Sequence[SeedGroup], setting: str | None = None) -> list[Sweep]:
    """Return the sweeps among `groups`.

    Args:
        groups: Of any tasks and models.
        setting: A name such as `task.n-distractors` or `n_distractors`. By default, every
            distractor setting, and then each other setting that connects further groups.

    Raises:
        UsageError: `setting` does not vary.
    """
    values = defaultdict(set)
    for group in groups:
        for name, value in group.settings.items():
            values[name].add(make_key(value))
    changed = {name for group in groups for name in list_changed_settings(group.first)}
    names = sorted(
        changed - _SOURCE_SETTINGS.keys(), key=lambda n: (not _is_distractor(n), -len(values[n]), n)
    )
    sweeps = [sweep for name in names for sweep in _find_sweeps_along(name, groups)]
    if setting is None:
        return list(_omit_redundant_sweeps(sweeps))
    name = setting.replace("-", "_")
    if selected := [s for s in sweeps if name in (s.setting, s.setting.partition(".")[2])]:
        return selected
    raise make_unknown_name_error("varying setting", setting, (s.setting for s in sweeps))


def measure_robustness(sweep: Sweep, curve: Curve, score: str) -> Robustness | None:
    """Return None unless `curve` has `score`, higher being better, at two distractor strengths."""
    spec = get_score_spec(score)
    if not sweep.is_distractor or len(curve.points) < 2 or not spec or spec.direction != "higher":
        return None
    strengths, groups = zip(*curve.points, strict=True)
    means = [estimate.mean for group in groups if (estimate := group.estimate_score(score))]
    if len(means) < len(groups):
        return None
    values_by_seed = [{r.seed: r.scores[score] for r in group.results} for group in groups]
    interval = None
    if all(values.keys() == values_by_seed[0].keys() for values in values_by_seed):
        seed_curves = ([values[seed] for values in values_by_seed] for seed in values_by_seed[0])
        interval = groups[0].interval_function([_compute_area(strengths, c) for c in seed_curves])
    has_reference = means[0] > MIN_REFERENCE_SCORE
    half_point = _find_crossing(strengths, means, means[0] / 2) if has_reference else None
    area = Estimate(_compute_area(strengths, means), interval)
    stays_above_half = has_reference and half_point is None
    return Robustness(strengths[0], strengths[-1], area, half_point, stays_above_half)


def _compute_area(xs: Sequence[float], ys: Sequence[float]) -> float:
    segments = pairwise(zip(xs, ys, strict=True))
    return sum((x1 - x0) * (y0 + y1) / 2 for (x0, y0), (x1, y1) in segments) / (xs[-1] - xs[0])


def _find_crossing(xs: Sequence[float], ys: Sequence[float], level: float) -> float | None:
    for (x0, y0), (x1, y1) in pairwise(zip(xs, ys, strict=True)):
        if y1 <= level:
            return x0 + (x1 - x0) * (y0 - level) / (y0 - y1)
    return None


def _is_distractor(setting: str) -> bool:
    scope, _, name = setting.partition(".")
    return scope != "model" and name in DISTRACTOR_SETTINGS


def _get_config_changes(group: SeedGroup) -> dict[str, Any]:
    return flatten_settings(group.first.config_changes, "model.")


def _omit_redundant_sweeps(sweeps: list[Sweep]) -> Iterator[Sweep]:
    """Of a grid over several settings, keep the sweeps along the first."""
    covered: set[SeedGroup] = set()
    for sweep in sweeps:
        groups = {group for c in sweep.curves if len(c.points) > 1 for _, group in c.points}
        if sweep.is_distractor or not groups <= covered:
            covered |= groups
            yield sweep


def _find_sweeps_along(setting: str, groups: Sequence[SeedGroup]) -> Iterator[Sweep]:
    sources = [name for name, prefix in _SOURCE_SETTINGS.items() if setting.startswith(prefix)]

    def get_value_key(group: SeedGroup) -> Hashable:
        return make_key(group.settings.get(setting))

    def get_source_key(group: SeedGroup) -> Hashable:
        return tuple(make_key(group.settings.get(name)) for name in sources)

    def get_data_key(group: SeedGroup) -> Hashable:
        # Without an `eval_task`, the settings of scoring follow those of training.
        has_eval = group.first.eval_task or setting.startswith("eval.")
        return frozenset(
            (name, key)
            for name, key in group.data_keys.items()
            if name != setting and name not in sources and (has_eval or not name.startswith("eval"))
        )

    if len(set(map(get_value_key, groups))) < 2:
        return
    for same_data in split_by(groups, get_data_key):
        # If one value has two sources, the code was edited, and no source is known to be current.
        same_values = split_by(same_data, get_value_key)
        is_edited = any(len(set(map(get_source_key, same))) > 1 for same in same_values)
        for same_code in split_by(same_data, get_source_key) if is_edited else [same_data]:
            if sweep := _build_sweep(setting, same_code):
                yield sweep


def _has_setting(group: SeedGroup, setting: str) -> bool:
    """Return false for a model's setting that the group's model lacks. Controls have none."""
    return not setting.startswith("model.") or (setting in group.settings and not group.is_control)


def _build_sweep(setting: str, groups: list[SeedGroup]) -> Sweep | None:
    """Return None unless some model has two values of `setting`."""
    values = {
        make_key(value := group.settings.get(setting)): value
        for group in groups
        if _has_setting(group, setting)
    }
    if sum(map(is_number, values.values())) > 1:
        values.pop(None, None)  # A default that is not recorded has no position on a numeric axis.
    if len(values) < 2:
        return None
    keys = sorted(values, key=lambda key: (key is not None, not is_number(key), key))
    index_by_key = {key: index for index, key in enumerate(keys)}

    def get_index(group: SeedGroup) -> int:
        """Return the index of the group's value, or -1 if it has none."""
        key = make_key(group.settings.get(setting))
        return index_by_key.get(key, -1) if _has_setting(group, setting) else -1

    lines = [
        line
        for same_model in split_by(groups, lambda group: group.name)
        for line in _split_lines(setting, same_model, get_index)
    ]
    model_lines = [line for line in lines if not line[0].is_control] or lines
    if all(len(line) < 2 for line in model_lines):
        return None
    # A directory also holds models that ran only at the default, and that are not of this sweep.
    lines = [x for x in lines if len(x) > 1 or x[0].is_control or get_index(x[0]) < 0]
    keys = [keys[i] for i in sorted({get_index(group) for x in lines for group in x} - {-1})]
    lines.sort(key=lambda line: line[0].is_control)
    labels = [_format_label(line[0], setting, get_index(line[0]) < 0) for line in lines]
    labels = add_distinguishing_notes(labels, [line[0] for line in lines])
    curves = [
        Curve(label, [(g.settings.get(setting), g) for g in line], get_index(line[0]) < 0)
        for label, line in zip(labels, lines, strict=True)
    ]
    budget = format_budget(groups[0].first, with_batches=setting != "batches")
    return Sweep(setting, _format_title(setting, groups), budget, [values[k] for k in keys], curves)


def _split_lines(
    setting: str, groups: list[SeedGroup], get_index: Callable[[SeedGroup], int]
) -> Iterator[list[SeedGroup]]:
    """Split one model's `groups` into lists that differ only in `setting`, sorted by its value."""
    names = sorted({name for group in groups for name in _get_config_changes(group)} - {setting})

    def get_key(group: SeedGroup) -> Hashable:
        config = tuple(make_key(group.settings.get(name)) for name in names)
        return config, group.code, group.precision, group.variant, get_index(group) < 0

    def get_priority(group: SeedGroup) -> tuple[int, int]:
        return len(group.results), len(group.first.task_options)

    for line in split_by(groups, get_key):
        # FourRooms-Distract-n0-v0 and -n30-v0 with n_distractors=0 are two cells at one value.
        same_values = split_by(sorted(line, key=get_index), get_index)
        yield [max(same, key=get_priority) for same in same_values]


def _format_label(group: SeedGroup, setting: str, is_constant: bool) -> str:
    changes = {name: v for name, v in _get_config_changes(group).items() if name != setting}
    if is_constant and _has_setting(group, setting):
        changes[setting] = None
    return group.name + format_changes(dict(sorted(changes.items())))


def _format_title(setting: str, groups: list[SeedGroup]) -> str:
    def format_shared(prefix: str, task_id: str, options: Settings) -> str:
        """Return the task without `setting`, which its id may contain."""
        registered = get_registered_settings(task_id)
        defaults = get_default_settings(task_id)
        changes = {name: v for name, v in options.items() if v != defaults.get(name)}
        if setting in flatten_settings(registered, prefix):
            task_id = get_task_stem(task_id)
        omitted = (setting, *_SOURCE_SETTINGS)
        return format_task(task_id, {n: v for n, v in changes.items() if prefix + n not in omitted})

    first = next((group.first for group in groups if group.first.eval_task), groups[0].first)
    title = format_shared("task.", first.task, first.task_options)
    if first.eval_task:
        title += f", scored on {format_shared('eval.', first.eval_task, first.eval_task_options)}"
    return title
