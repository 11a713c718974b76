"""The command that reproduces the paper."""

import sys
from pathlib import Path

from tyro.conf import Positional

from adjepa_bench.cli.running import redirect_stdout_to_stderr
from adjepa_bench.errors import CellsFailed
from adjepa_bench.protocol import BudgetName


def reproduce(
    study: Positional[tuple[str, ...]] = (),
    budget: BudgetName = "quick",
    out: Path = Path("runs"),
    record: Path = Path("studies"),
    train: bool = True,
    jobs: int | None = None,
    device: str = "auto",
) -> None:
    """Run the paper's studies, and write each claim's verdict.

    Args:
        study: Default: all of gridworld-probes, gridworld-control, synthetic-grid,
            predictability, sampled-centering, occluded-dmc, freeway, post-hoc, steering,
            negative-results and capacity.
        budget: paper runs the full grids; quick and smoke run a subset.
        out: The output directory for the cells, which `run` can share.
        record: The directory for the page, its figures and its records. A cell runs only if a
            claim needs a score that has no valid record there.
        train: Run the missing cells. Without it, only cells that are finished are recorded.
        jobs: The number of cells to run in parallel, each on one thread. Default: one per core.
        device: auto, cpu, mps, cuda or cuda:N.
    """
    from adjepa_bench.studies.running import reproduce_studies

    with redirect_stdout_to_stderr():
        reproduction = reproduce_studies(study, budget, out, record, train, jobs, device)
    print(reproduction.text)
    print(f"Wrote {reproduction.page_path}", file=sys.stderr)
    if reproduction.failures:
        raise CellsFailed(reproduction.failures, [])
