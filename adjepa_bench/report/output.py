"""Build a report of the results under some paths, and write it in one of several formats."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from adjepa_bench.errors import UsageError, make_unknown_name_error
from adjepa_bench.protocol import PROTOCOL_VERSION
from adjepa_bench.report import records
from adjepa_bench.report.charts import Chart, make_chart
from adjepa_bench.report.curves import Sweep, find_sweeps
from adjepa_bench.report.groups import TaskGroup, group_results, list_seed_groups
from adjepa_bench.report.summary import Table, make_sweep_table, make_task_table
from adjepa_bench.results.schema import Result, read_result_files
from adjepa_bench.utils.files import ensure_writable_directory, write_atomic

CREATOR = "adjepa-bench report"
FIGURE_FORMATS = ("png", "pdf", "svg")
_FORMATS_BY_SUFFIX = {".txt": "table", ".htm": "html"} | {
    f".{name}": name for name in ("csv", "tex", "html", *FIGURE_FORMATS)
}
_DEFAULT_SCORES = ("overall", "effect", "sight", "control", "mpc")
_FILE_PREFIXES = {
    "table": f"Written by `{CREATOR}`.\n\n",
    "csv": "\ufeff",  # Without a byte order mark, Excel does not assume UTF-8.
}
# How each generated file begins. A document that only includes a generated figure does not match.
_SIGNATURE = re.compile(
    b"|".join(
        [
            rb"(% )?Written by `CREATOR`\.",
            rb"\xef\xbb\xbf" + ",".join(records.IDENTITY_COLUMNS).encode(),
            rb'<!doctype html>.{,200}<meta name="generator" content="CREATOR">',
            rb"\x89PNG.{,60}Software\x00CREATOR",
            rb"%PDF-1\.4\n%\xac\xdc \xab\xba.*/Creator \(CREATOR\)",  # Matplotlib's header
            rb"<\?xml .{,1000}<dc:title>CREATOR</dc:title>",
        ]
    ).replace(b"CREATOR", CREATOR.encode()),
    re.DOTALL,
)
_MAX_SIGNATURE_BYTES = 2**24


@dataclass(frozen=True)
class Report:
    """Results, grouped by task and along the settings that vary."""

    results: list[Result]
    task_groups: list[TaskGroup]
    sweeps: list[Sweep]
    requested_scores: list[str]

    @property
    def plotted_scores(self) -> list[str]:
        return self.requested_scores or ["overall"]

    def make_task_tables(self) -> list[Table]:
        scores = self.requested_scores or list(_DEFAULT_SCORES)
        return [make_task_table(task_group, scores) for task_group in self.task_groups]

    def make_curves(self) -> list[tuple[Chart, Table]]:
        return [
            (chart, make_sweep_table(sweep, score))
            for sweep in self.sweeps
            for score in self.plotted_scores
            if (chart := make_chart(sweep, score))
        ]

    def count_results_off_curves(self) -> int:
        """Return the number of results that are on no curve, or 0 if there is no curve."""
        shown = {g for sweep in self.sweeps for curve in sweep.curves for _, g in curve.points}
        groups = list_seed_groups(self.task_groups) if shown else []
        return sum(len(group.results) for group in groups if group not in shown)

    def list_legend_lines(self) -> list[str]:
        """Return the sentences that explain the tables."""
        lines = []
        if any(len(group.results) > 1 for group in list_seed_groups(self.task_groups)):
            lines.append("± is half the width of Student's 95% interval for the mean over seeds.")
        if any(sweep.is_distractor for sweep in self.sweeps):
            lines.append(
                "area is the mean height of the curve. halves at is where it first falls to half "
                "of its first value, interpolated."
            )
        if any(result.protocol_version < PROTOCOL_VERSION for result in self.results):
            lines.append(
                "Do not cite protocol 1's overall, effect, sight, control or mpc: its decoder "
                "could learn the dynamics. `adjepa-bench run` scores stored weights again."
            )
        return lines


def build_report(
    paths: Sequence[Path], scores: Sequence[str], setting: str | None, with_curves: bool
) -> Report:
    """Read and group the results under `paths`.

    Raises:
        UsageError: There is no result, a file is invalid, or a score or `setting` is unknown.
    """
    results = [result for _, result in read_result_files(paths)]
    if not results:
        names = ", ".join(map(str, paths))
        raise UsageError(f"{names} contains no result file. `adjepa-bench run` writes them")
    stored_scores = records.list_stored_scores(results)
    for score in scores or ["overall"]:
        if score not in stored_scores:
            raise make_unknown_name_error("score", score, stored_scores)
        if all(result.scores.get(score) is None for result in results):
            reason = next(result.reasons[score] for result in results if score in result.reasons)
            raise UsageError(f"no result has a value of {score}: {reason}")
    task_groups = group_results(sorted(results, key=_get_sort_key))
    sweeps = find_sweeps(list_seed_groups(task_groups), setting) if with_curves else []
    return Report(results, task_groups, sweeps, list(dict.fromkeys(scores)))


def resolve_output(file_format: str | None, path: Path | None) -> tuple[str, Path | None]:
    """Return the format to write, and the file to write, or None for standard output.

    Raises:
        UsageError: The two disagree, or the file exists and is not an earlier report.
    """
    if path is None:
        if (file_format := file_format or "table") not in ("html", *FIGURE_FORMATS):
            return file_format, None
        path = Path(f"report.{file_format}")
    path = path.expanduser()
    implied = _FORMATS_BY_SUFFIX.get(path.suffix.lower())
    if implied in FIGURE_FORMATS and file_format in FIGURE_FORMATS:
        file_format = implied
    if not (file_format := file_format or implied):
        raise UsageError(f"--out {path} needs --format, or one of {', '.join(_FORMATS_BY_SUFFIX)}")
    is_text_file = implied == "table" and file_format not in FIGURE_FORMATS
    if implied not in (None, file_format) and not is_text_file:
        raise UsageError(f"--format {file_format} does not match the suffix of --out {path}")
    if (path.exists() or path.is_symlink()) and not _is_generated(path):
        raise UsageError(
            f"will not replace {path}, which `{CREATOR}` did not write. Choose another --out"
        )
    return file_format, path


def render_report(report: Report, file_format: str, per_seed: bool = False) -> str | bytes:
    """Return the report's text, or the bytes of its figure.

    Args:
        report: From `build_report`.
        file_format: From `resolve_output`.
        per_seed: Give a CSV file a row for each result, and not for each mean.
    """
    if file_format == "csv":
        scores = report.requested_scores or records.list_stored_scores(report.results)
        if per_seed:
            return records.format_csv(records.make_cell_records(report.results, scores))
        return records.format_csv(
            records.make_mean_records(
                report.task_groups, report.sweeps, scores, report.plotted_scores
            )
        )
    curves = report.make_curves()
    if file_format in FIGURE_FORMATS:
        from adjepa_bench.report import figure  # Matplotlib is slow to import.

        if curves:
            return figure.draw_charts([chart for chart, _ in curves], file_format, CREATOR)
        return figure.draw_bars(report.task_groups, report.plotted_scores, file_format, CREATOR)
    task_tables, legend = report.make_task_tables(), report.list_legend_lines()
    if file_format == "table":
        texts = [table.format_text() for table in (*task_tables, *(t for _, t in curves))]
        return "\n\n".join([*texts, "\n".join(legend)]).rstrip() + "\n"
    from adjepa_bench.report.templating import render_template

    context = {"report": report, "curves": curves, "task_tables": task_tables, "legend": legend}
    return render_template(f"report.{file_format}.j2", context)


def write_report(path: Path, file_format: str, content: str | bytes) -> None:
    """Write the output of `render_report` to `path`, and create its directory."""
    if isinstance(content, str):
        content = _FILE_PREFIXES.get(file_format, "") + content
    write_atomic(ensure_writable_directory(path.parent) / path.name, content)


def _get_sort_key(result: Result) -> list[object]:
    """Sort by task, settings and model, with numbers in numeric order. Directories have hashes."""
    text = " ".join([*result.task_key, result.budget, result.label])
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?)", text)
    return [-result.protocol_version, *(float(p) if i % 2 else p for i, p in enumerate(parts))]


def _is_generated(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(_SIGNATURE.match(file.read(_MAX_SIGNATURE_BYTES)))
