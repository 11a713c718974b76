"""Write one cell's curve and scores to TensorBoard or to Weights & Biases."""

import os
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from gymnasium.error import DependencyNotInstalled

from adjepa_bench.errors import UsageError
from adjepa_bench.runner.curves import Point
from distractor_envs.checks import import_extra

_FLUSH_INTERVAL_SECONDS = 5
_DEFAULT_PROJECT = "adjepa-bench"


@dataclass(frozen=True)
class LogTarget:
    """Where a cell is logged, and under what names."""

    log_directory: Path  # of the whole sweep
    cell_path: Path  # the cell's directory, relative to the output directory
    run_id: str  # the same in every attempt at one training
    name: str
    group: str  # the same for every seed
    config: dict[str, Any]


class LogWriter(Protocol):
    """One attempt at a cell. It receives the whole curve, from index 0, even after a resume."""

    def __init__(self, target: LogTarget) -> None: ...

    @staticmethod
    def check_available() -> None:
        """Raise `UsageError` if no cell could be logged."""

    def write_point(self, index: int, point: Point) -> None: ...

    def write_scores(self, scores: dict[str, float], step: int) -> None: ...

    def close(self, is_complete: bool) -> None: ...


def _import_library(name: str) -> ModuleType:
    try:
        return import_extra(name, name)
    except DependencyNotInstalled as error:
        raise UsageError(str(error)) from error


def _name_values(point: Point) -> dict[str, float]:
    return {f"train/{name}": value for name, value in point.items() if name != "step"}


class TensorBoardWriter:
    """Writes an event file to `tensorboard/MODEL/TASK/BUDGET-seedN`."""

    def __init__(self, target: LogTarget) -> None:
        from torch.utils.tensorboard import SummaryWriter

        directory = target.log_directory / "tensorboard" / target.cell_path
        # `purge_step` hides the points of earlier attempts, which this one writes again.
        self._writer = SummaryWriter(directory, purge_step=0, flush_secs=_FLUSH_INTERVAL_SECONDS)

    @staticmethod
    def check_available() -> None:
        _import_library("tensorboard")

    def write_point(self, index: int, point: Point) -> None:
        for name, value in _name_values(point).items():
            self._writer.add_scalar(name, value, int(point["step"]))

    def write_scores(self, scores: dict[str, float], step: int) -> None:
        for name, value in scores.items():
            self._writer.add_scalar(f"scores/{name}", value, step)

    def close(self, is_complete: bool) -> None:
        self._writer.close()


class WandbWriter:
    """Writes one W&B run, whose history has a row for each point."""

    def __init__(self, target: LogTarget) -> None:
        wandb = _import_library("wandb")
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or _DEFAULT_PROJECT,
            dir=target.log_directory,
            id=target.run_id,
            resume="allow",
            reinit="create_new",  # Several cells are open at once.
            name=target.name,
            group=target.group,
            config=target.config,
            # This process's output and load are those of the whole sweep, and not of the cell.
            settings=wandb.Settings(
                console="off", quiet=True, x_disable_stats=True, x_disable_meta=True
            ),
        )
        self._run.define_metric("train/*", step_metric="step")
        self._stored_row_count = self._run.step

    @staticmethod
    def check_available() -> None:
        wandb = _import_library("wandb")
        try:
            if wandb.setup().settings.mode == "online":
                wandb.login()  # Any prompt must come before the progress bars.
        except wandb.Error as error:
            raise UsageError(f"wandb: {error}. WANDB_MODE=offline needs no account") from error

    def write_point(self, index: int, point: Point) -> None:
        if index >= self._stored_row_count:
            row = {"step": int(point["step"]), **_name_values(point)}
            self._run.log(row, step=index, commit=True)

    def write_scores(self, scores: dict[str, float], step: int) -> None:
        self._run.summary.update({f"scores/{name}": value for name, value in scores.items()})

    def close(self, is_complete: bool) -> None:
        self._run.finish(exit_code=0 if is_complete else 1)


LOG_WRITERS: dict[str, type[LogWriter]] = {"tensorboard": TensorBoardWriter, "wandb": WandbWriter}
