"""Generate the studies' page: each study's command, table, verdicts and figure."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

from adjepa_bench.errors import UsageError
from adjepa_bench.report.formatting import format_score
from adjepa_bench.studies.catalog import STUDIES
from adjepa_bench.studies.design import TOLERANCE, ParameterSweep, Study
from adjepa_bench.studies.figures import draw_claims, draw_sweep
from adjepa_bench.studies.labels import format_measure, format_rule, format_task
from adjepa_bench.studies.records import StudyRecords
from adjepa_bench.studies.verdicts import NOT_RUN, ClaimResult, evaluate_claim, evaluate_sweep
from adjepa_bench.utils.files import write_atomic

# How the page begins, in this and every earlier release.
_SIGNATURE = """\
# The paper's claims at the `{budget}` budget

`adjepa-bench reproduce` writes this page from the files in `results/`."""

_INTRODUCTION = """ The paper is "Dueling World
Models" (arXiv 2608.06706). Its settings table was not available, so our settings may differ from
its authors', and a claim that is not reproduced here may well hold with theirs.

**Ours** is the mean over seeds, with their range. A claim is reproduced if that mean meets its
**rule**: the paper's value within {tolerance}, or a stated bound. **Floor** is `recover` from the
action alone. A value at or under the floor shows nothing about a model, whatever its verdict. A
verdict is provisional until all of its seeds have been run. A **retry** holds a claim to the same
rule under settings that were chosen after it had failed, so it is weaker evidence. The paper's
models train with the paper's one-step loss where a row says **1-step**, and else with our default
three-step loss. **Precision** is that of training.

A record counts only if its model and task have their current versions. A protocol 1 record counts
only for scores that protocol 2 measures in the same way: the probes, `separation` and `leak`, but
no probe of `standard`'s own channel, and nothing that reads the decoder (`overall`, `mpc`,
`steering`). A claim with no such record is **not run**, and its study's command runs it.
"""

_DrawFigure = Callable[[], bytes]


@dataclass(frozen=True)
class Section:
    title: str
    summary: str
    text: str
    draw_figure: _DrawFigure | None  # None if the study has no value


def render_section(name: str, records: StudyRecords) -> Section:
    """Return the part of the page for the study `name`."""
    study = STUDIES[name](records.budget == "paper")
    summary, table, draw_figure = (
        _render_claims(study, records)
        if isinstance(study, Study)
        else _render_sweep(study, records)
    )
    command = f"`adjepa-bench reproduce {name} --budget {records.budget}`"
    parts = [f"## {study.title}", command, study.settings, table]
    if draw_figure:
        parts.append(f"![{study.title}]({_get_figure_name(name, records.budget)})")
    return Section(study.title, summary, "\n\n".join(parts), draw_figure)


def render_page(records: StudyRecords) -> str:
    """Return the Markdown page of all studies."""
    sections = [render_section(name, records) for name in STUDIES]
    overview = _format_table(("Study", "Claims"), [[s.title, s.summary] for s in sections])
    introduction = (_SIGNATURE + _INTRODUCTION).format(budget=records.budget, tolerance=TOLERANCE)
    return introduction + "\n" + "\n\n".join([overview, *(s.text for s in sections)]) + "\n"


def check_no_foreign_files(directory: Path, budget: str) -> None:
    """Raise `UsageError` if `write_page` could replace a file that it did not generate."""
    page_path = directory / f"{budget}.md"
    page = page_path.read_text("utf-8", errors="replace") if page_path.is_file() else ""
    conflicts = [] if page.startswith(_SIGNATURE.format(budget=budget)) else [page_path]
    figure_names = (_get_figure_name(name, budget) for name in STUDIES)
    conflicts += [directory / name for name in figure_names if f"]({name})" not in page]
    if conflicts := [path for path in conflicts if path.exists()]:
        raise UsageError(
            f"will not replace {', '.join(map(str, conflicts))}, which `adjepa-bench reproduce` "
            "did not generate. Choose another --record directory"
        )


def write_page(directory: Path, records: StudyRecords) -> Path:
    """Write the page and its figures to `directory`, and return the page's path.

    Raises:
        UsageError: If that would replace a file that was not generated.
    """
    check_no_foreign_files(directory, records.budget)
    figure_paths = {name: directory / _get_figure_name(name, records.budget) for name in STUDIES}
    draw_functions = {name: render_section(name, records).draw_figure for name in STUDIES}
    # A figure counts as generated while the page links to it, which fixes the order of these steps.
    for name in STUDIES:
        if not draw_functions[name]:
            figure_paths[name].unlink(missing_ok=True)
    write_atomic(page_path := directory / f"{records.budget}.md", render_page(records))
    for name, draw_figure in draw_functions.items():
        if draw_figure:
            write_atomic(figure_paths[name], draw_figure())
    return page_path


def _get_figure_name(study_name: str, budget: str) -> str:
    return f"{study_name}-{budget}.png"


def _format_table(headings: Sequence[str], rows: list[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _format_claim_row(result: ClaimResult) -> list[str]:
    claim, values = result.claim, result.values
    mean = format_score(fmean(values) if values else None, 3)
    if len(values) > 1:
        mean += f" ({format_score(min(values), 3)} to {format_score(max(values), 3)})"
    required = result.required_seed_count
    return [
        *(format_task(claim.measure.arm), format_measure(claim)),
        *(claim.paper_value, format_rule(claim), mean),
        str(len(values)) + f" of {required}" * (len(values) < required),
        *(", ".join(result.precisions) or "-", format_score(result.floor, 3), result.verdict),
    ]


def _render_claims(study: Study, records: StudyRecords) -> tuple[str, str, _DrawFigure | None]:
    results = [evaluate_claim(claim, records) for claim in study.claims]
    counts = Counter(result.verdict for result in results)
    summary = ", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items()))
    table = _format_table(
        ("Task", "Measure", "Paper", "Rule", "Ours", "Seeds", "Precision", "Floor", "Verdict"),
        [_format_claim_row(result) for result in results],
    )
    measured = [result for result in results if result.values]
    return summary, table, partial(draw_claims, measured) if measured else None


def _render_sweep(
    sweep: ParameterSweep, records: StudyRecords
) -> tuple[str, str, _DrawFigure | None]:
    points, rows = evaluate_sweep(sweep, records), []
    for point in points:
        seed_count = max(map(len, point.values_by_score.values()))
        cells = [
            format_score(fmean(values), 3) + f" (n = {len(values)})" * (len(values) < seed_count)
            if values
            else NOT_RUN
            for values in point.values_by_score.values()
        ]
        rows.append([format_task(point.arm), str(point.latent_size), str(seed_count), *cells])
    complete_count = sum(all(point.values_by_score.values()) for point in points)
    summary = f"{len(points)} of {len(sweep.arms)} settings run, {complete_count} with every score"
    table = _format_table(("Task", "Latent", "Seeds", *sweep.scores), rows)
    has_values = any(any(point.values_by_score.values()) for point in points)
    return summary, table, partial(draw_sweep, points) if has_values else None
