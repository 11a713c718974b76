"""Run the cells whose records are missing or outdated, and update the studies' page."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from adjepa_bench.errors import make_unknown_name_error
from adjepa_bench.results.store import ResultDirectory
from adjepa_bench.runner.compute import Compute
from adjepa_bench.runner.options import RunOptions
from adjepa_bench.runner.plan import PlannedCell, plan_cells, resolve_models
from adjepa_bench.runner.sweep import run_planned
from adjepa_bench.studies import page
from adjepa_bench.studies.catalog import STUDIES, list_required_scores
from adjepa_bench.studies.design import Arm
from adjepa_bench.studies.extras import measure_extras
from adjepa_bench.studies.records import StudyRecords
from adjepa_bench.utils.files import ensure_writable_directory


@dataclass(frozen=True)
class Reproduction:
    text: str  # the requested studies' sections of the page
    page_path: Path
    failures: list[str]


def reproduce_studies(
    names: Sequence[str],
    budget: str,
    output_directory: Path,
    record_directory: Path,
    train: bool = True,
    jobs: int | None = None,
    device: str = "auto",
) -> Reproduction:
    """Bring the records of some studies up to date, and write the page of all studies.

    Args:
        names: Keys of `STUDIES`. Empty means all of them.
        budget: The budget name.
        output_directory: Where cells are run, or found finished.
        record_directory: Where the records, the page and its figures are stored.
        train: Run the missing cells. If False, only finished cells are recorded.
        jobs: The number of cells to run in parallel.
        device: The device on which to run them.

    Raises:
        UsageError: If a name is unknown, or `record_directory` has a foreign file of a page's name.
    """
    names = list(dict.fromkeys(names or STUDIES))
    for name in names:
        if name not in STUDIES:
            raise make_unknown_name_error("study", name, STUDIES)
    record_directory = ensure_writable_directory(record_directory)
    page.check_no_foreign_files(record_directory, budget)
    records, output_directory = (
        StudyRecords(record_directory, budget),
        output_directory.expanduser(),
    )

    cells = [
        (a, _plan_cell(a, seed, budget, device)) for a, seed in find_missing_cells(names, records)
    ]
    failures = []
    if train and cells:
        options = RunOptions(out=output_directory, jobs=jobs, threads=1, device=(device,))
        failures = run_planned([planned for _, planned in cells], options).failures
    for arm, planned in cells:
        _record_if_finished(arm, planned, output_directory, records)
    text = "\n\n".join(page.render_section(name, records).text for name in names)
    return Reproduction(text, page.write_page(record_directory, records), failures)


def find_missing_cells(names: Sequence[str], records: StudyRecords) -> list[tuple[Arm, int]]:
    """Return each arm and seed for which the studies `names` need a score that has no record."""
    cells = []
    for name in names:
        study = STUDIES[name](records.budget == "paper")
        for measure, seeds in study.list_requirements(records.budget):
            for seed in seeds:
                record = records.read(measure.arm, seed)
                is_recorded = record is not None and measure.score in record.scores
                if not is_recorded and (measure.arm, seed) not in cells:
                    cells.append((measure.arm, seed))
    return cells


def _plan_cell(arm: Arm, seed: int, budget: str, device: str) -> PlannedCell:
    # One thread, so that a cell's scores do not depend on how many others are missing.
    compute = Compute(device, arm.precision, threads=1)
    models, tasks = resolve_models(arm.model), [arm.make_task()]
    (planned,) = plan_cells(models, tasks, [seed], budget, arm.config, compute, False)
    return planned


def _record_if_finished(
    arm: Arm, planned: PlannedCell, output_directory: Path, records: StudyRecords
) -> None:
    directory = ResultDirectory(output_directory, planned.identity)
    if not (result := directory.read_finished_result(arm.precision)):
        return
    extras = {}
    if result.training.batches:
        extras = measure_extras(planned.cell, directory.path, list_required_scores(arm))
    if superseded_directory := records.write(arm, result, extras):
        message = f"Moved the outdated record of {planned.cell} to {superseded_directory}"
        print(message, file=sys.stderr)
