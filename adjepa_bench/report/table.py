"""Print results and comparisons as terminal tables."""

from adjepa_bench.report.curves import find_sweeps
from adjepa_bench.report.formatting import format_score, format_score_heading, format_text_table
from adjepa_bench.report.groups import TaskGroup, group_results, list_seed_groups, split_by
from adjepa_bench.report.summary import list_notes, make_sweep_table
from adjepa_bench.results.comparison import Difference
from adjepa_bench.results.schema import Result
from adjepa_bench.results.score_specs import HEADLINE, SCORE_SPECS
from adjepa_bench.results.statistics import compute_mean
from adjepa_bench.results.verdicts import get_verdict
from adjepa_bench.utils.text import pluralize_noun

_LEGEND = (
    "Read overall first: effect (predicts actions) x sight (sees the state). ↓: lower is better.\n"
    "`adjepa-bench diagnose CELL_DIRECTORY` shows what lies behind a verdict."
)


def print_results(results: list[Result], all_scores: bool = False) -> None:
    """Print one table per task, with a column per model that holds its mean over seeds.

    Only results that differ in nothing but the seed share a column. Each model's verdict follows
    its table. If a setting varies, a last table has `overall` along it.

    Args:
        results: The results, in the order of their tables and columns.
        all_scores: Print every score and the per-factor scores, not only the `HEADLINE` scores.
    """
    task_groups = group_results(results)
    for task_group in task_groups:
        print(*_format_task_group(task_group, all_scores), sep="\n", end="\n\n")
    for sweep in find_sweeps(list_seed_groups(task_groups)):
        print(make_sweep_table(sweep, "overall").format_text(), end="\n\n")
    if results:
        print(_LEGEND)


def print_differences(differences: list[Difference]) -> None:
    """Print the output of `compare` as a table."""
    rows = [["task", "budget", "score", "seeds", "A", "B", "A - B", "95% interval", "verdict"]]
    rows += [
        [
            f"{row.task} ({row.note})" if row.note else row.task,
            *(row.budget, row.score, str(len(row.seeds))),
            *(format_score(value, 3) for value in (row.a, row.b, row.difference)),
            " to ".join(format_score(bound, 3) for bound in row.interval or ()),
            row.verdict,
        ]
        for row in differences
    ]
    print(format_text_table(rows, left_column_count=len(rows[0])))
    if any(row.verdict == "within noise" for row in differences):
        print("Within noise: the interval contains zero, so these seeds show no difference.")


def _format_task_group(task_group: TaskGroup, all_scores: bool) -> list[str]:
    seeds = sorted({result.seed for result in task_group.results})
    rows = [["score"]]
    for label, group in task_group.groups.items():
        count = len(group.results)
        rows[0].append(label if count == len(seeds) else f"{label} [{count} of {len(seeds)}]")
    columns = [list(map(_flatten_scores, group.results)) for group in task_group.groups.values()]
    for name in _list_score_names(task_group.results) if all_scores else HEADLINE:
        means = [compute_mean(scores.get(name) for scores in column) for column in columns]
        if any(mean is not None for mean in means):
            rows.append([format_score_heading(name), *map(format_score, means)])
    seed_text = f"seed {seeds[0]}" if len(seeds) == 1 else f"mean of {len(seeds)} seeds"
    lines = [f"{task_group.title}, {seed_text}", format_text_table(rows), *list_notes(task_group)]
    for label, group in task_group.groups.items():
        lines += [] if group.is_control else _format_verdicts(label, group.results)
    return lines


def _format_verdicts(label: str, results: list[Result]) -> list[str]:
    """Return a line for each distinct verdict, with its seeds unless all seeds agree."""
    lines = []
    for same in split_by(results, lambda result: get_verdict(result).name):
        verdicts = list(map(get_verdict, same))
        seeds = f", {pluralize_noun('seed', len(same))} {', '.join(str(r.seed) for r in same)}"
        has_one_explanation = len({verdict.explanation for verdict in verdicts}) == 1
        text = f"{verdicts[0].name}." + f" {verdicts[0].explanation}" * has_one_explanation
        lines.append(f"{label}{seeds * (len(same) < len(results))}: {text}")
    return lines


def _flatten_scores(result: Result) -> dict[str, float | None]:
    """Return the scores, followed by the per-factor scores under names such as `sight[x]`."""
    return result.scores | {
        f"{score}[{factor}]": getattr(factor_scores, score)
        for score in ("sight", "effect")
        for factor, factor_scores in result.factor_scores.items()
    }


def _list_score_names(results: list[Result]) -> list[str]:
    stored_names = (name for result in results for name in _flatten_scores(result))
    return list(dict.fromkeys([*SCORE_SPECS, *stored_names]))
