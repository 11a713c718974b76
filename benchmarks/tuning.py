"""Give every trained baseline but our own two the same hyperparameter search.

Each model gets four trials on vector tasks and four on pixels, at a quarter of the budget's batches
and without planning, on a seed that no leaderboard uses. Run the command again to resume it.

    python benchmarks/tuning.py [MODEL ...] [--jobs N] [--device DEVICE ...]
"""

import csv
import io
import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import tyro

from adjepa_bench import Result, UsageError, get_task
from adjepa_bench.errors import make_unknown_name_error
from adjepa_bench.models.config import build_config, get_config_changes
from adjepa_bench.models.registry import find_model
from adjepa_bench.protocol import BudgetName
from adjepa_bench.runner.compute import Compute, validate_devices
from adjepa_bench.runner.options import RunOptions
from adjepa_bench.runner.plan import plan_cells, resolve_models
from adjepa_bench.runner.sweep import run_planned
from adjepa_bench.tasks.base import Task
from adjepa_bench.utils.files import write_atomic

SEED = 100
BATCH_DIVISOR = 4
MIN_IMPROVEMENT = 0.05  # in mean `overall`, for a trial to replace the initial configuration
TASK_IDS = ("DMC-CheetahRun-Clean-v0", "FourRooms-Distract-n30-v0", "Synthetic-Nonlinear-dw16-v0")
SCORE_NAMES = ("overall", "sight", "effect")

Config = dict[str, Any]


def make_trials(
    vector: list[Config], pixels: list[Config] | None = None
) -> dict[str, list[Config]]:
    """Return the changes for each observation kind, with the initial configuration first."""
    return {"vector": [{}, *vector], "pixels": [{}, *(pixels or vector)]}


_LOWER_RATE, _FULL_BATCH = {"learning_rate": 3e-4}, {"batch_share": 1.0}
_JEPA_TRIALS = make_trials(
    [{"learning_rate": 1e-3}, {"selection_start": 0.0}, {"selection": "last"}],
    [{"learning_rate": 1e-3}, {"action_weight": 1.0}, {"latent_dim": 256}],
)
TRIALS = {
    **dict.fromkeys(("centered", "standard", "residual", "noncentered", "gated"), _JEPA_TRIALS),
    "tia": make_trials(
        [
            {"adversarial_weight": 20_000.0, "distractor_weight": 1.5},  # the source's
            {"adversarial_weight": 100.0, "distractor_weight": 1.5},
            _FULL_BATCH,
        ]
    ),
    "rssm": make_trials([{"kl_weight": 0.1}, _FULL_BATCH, _LOWER_RATE]),
    "repo": make_trials([{"kl_bound": 3.0, "initial_beta": 1e-5}, _FULL_BATCH, _LOWER_RATE]),
    "lewm": make_trials([{"latent_dim": 64}, {"sigreg_weight": 0.01}, _LOWER_RATE]),
    "smwm": make_trials([{"latent_dim": 64}, {"inverse_weight": 100.0}, _LOWER_RATE]),
    "multistep-inverse": make_trials([{"latent_dim": 256}, {"forward_share": 0.04}, _LOWER_RATE]),
    "raw-dynamics": make_trials([{"rollout": 1}, {"learning_rate": 3e-3}, _LOWER_RATE]),
}
# The values from which the search starts, where its outcome has replaced them as defaults.
INITIAL_CONFIGS: dict[str, Config] = {
    "gated": _LOWER_RATE,
    "tia": {"batch_share": 0.5},
    "repo": {"kl_bound": 1.0, "initial_beta": 1e-3},
    "raw-dynamics": {"rollout": 3},
}


@dataclass(frozen=True)
class TrialCell:
    """One configuration of one model on one task."""

    model: str
    changes: Config  # to the initial configuration
    task: Task

    @property
    def config(self) -> Config:
        return INITIAL_CONFIGS.get(self.model, {}) | self.changes

    def get_scores(self, results: list[Result]) -> dict[str, float | None]:
        """Return this cell's scores among `results`. They are None if it failed."""
        model_class = find_model(self.model).load()
        config_changes = get_config_changes(model_class, build_config(model_class, self.config))
        key = (self.model, config_changes, self.task.id)
        scores = next((r.scores for r in results if (r.model, r.config_changes, r.task) == key), {})
        return {name: scores.get(name) for name in SCORE_NAMES}


def get_observation_kind(task: Task) -> str:
    return "pixels" if task.pixels else "vector"


def shorten_task(task_id: str, budget_name: str) -> Task:
    """Return the task with fewer batches and no planning."""
    task = get_task(task_id)
    budget = task.get_budget(budget_name)
    budget = replace(budget, batches=budget.batches // BATCH_DIVISOR)
    return replace(task, budgets={budget_name: budget}, goal=None)


def make_row(cell: TrialCell, results: list[Result]) -> dict[str, Any]:
    return {
        "model": cell.model,
        "observations": get_observation_kind(cell.task),
        "trial": " ".join(f"{key}={value}" for key, value in cell.changes.items()) or "initial",
        "task": cell.task.id,
    } | {name: value and round(value, 4) for name, value in cell.get_scores(results).items()}


def select_trial(means: dict[str, float | None]) -> str:
    """Return the trial to adopt, given each one's mean `overall`, or None where a cell failed."""
    if means["initial"] is None:
        return "undecided"
    finished = {trial: mean for trial, mean in means.items() if mean is not None}
    best = max(finished, key=finished.__getitem__)
    return best if finished[best] > means["initial"] + MIN_IMPROVEMENT else "initial"


def format_table(rows: list[dict[str, Any]]) -> str:
    """Return a Markdown table of each trial's mean `overall`, and the selected trials."""
    groups: dict[tuple[str, str], dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        groups[row["model"], row["observations"]][row["trial"]].append(row["overall"])
    lines = ["| Model | Observations | Mean overall | Selected |", "|---|---|---|---|"]
    for (model, kind), trials in groups.items():
        means = {
            trial: None if None in scores else fmean(scores) for trial, scores in trials.items()
        }
        summary = "; ".join(
            f"{trial}: {'failed' if mean is None else f'{mean:.2f}'}"
            for trial, mean in means.items()
        )
        lines.append(f"| `{model}` | {kind} | {summary} | {select_trial(means)} |")
    return "\n".join(lines) + "\n"


def format_csv(rows: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def tune_models(
    models: tuple[str, ...] = tuple(TRIALS),
    /,
    task: tuple[str, ...] = TASK_IDS,
    jobs: int | None = None,
    device: tuple[str, ...] = ("auto",),
    budget: BudgetName = "quick",
    out: Path = Path("runs/tuning"),
) -> list[str]:
    """Run the trials, write tuning.csv and tuning.md, and return the failed cells' messages.

    Args:
        models: The baselines to tune.
        task: The tasks. Scores are averaged over those with the same kind of observation.
        jobs: The number of concurrent cells. Default: as many as the devices can serve.
        device: auto, cpu, mps, cuda or cuda:N, or several.
        budget: The budget to shorten.
        out: The output directory.
    """
    for model in models:
        if model not in TRIALS:
            raise make_unknown_name_error("tunable model", model, TRIALS)
    validate_devices(device)
    tasks = [shorten_task(task_id, budget) for task_id in dict.fromkeys(task or TASK_IDS)]
    cells = [
        TrialCell(model, changes, each)
        for model in dict.fromkeys(models)
        for each in tasks
        for changes in TRIALS[model][get_observation_kind(each)]
    ]
    # `adjepa_bench.run` takes one configuration. In a single sweep, all trials share the GPU.
    compute = Compute(device[0], threads=1)
    plan = [
        planned
        for cell in cells
        for planned in plan_cells(
            resolve_models(cell.model), [cell.task], [SEED], budget, cell.config, compute, False
        )
    ]
    outcome = run_planned(plan, RunOptions(out=out, device=device, jobs=jobs, threads=1))
    rows = [make_row(cell, outcome.results) for cell in cells]
    write_atomic(out / "tuning.csv", format_csv(rows))
    write_atomic(out / "tuning.md", table := format_table(rows))
    print(table)
    return outcome.failures


if __name__ == "__main__":
    try:
        sys.exit("\n".join(tyro.cli(tune_models, description=__doc__)) or None)
    except UsageError as error:
        sys.exit(f"error: {error}")
