"""The options of `run` and `score`. Each field is a flag and a keyword argument."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from adjepa_bench.errors import UsageError
from adjepa_bench.protocol import BudgetName
from adjepa_bench.runner.grid import as_list


@dataclass(frozen=True)
class ScoreOptions:
    """The options that `run` and `score` share."""

    budget: BudgetName = "quick"
    """The amount of data and training. smoke takes seconds and quick minutes."""
    out: Path = Path("runs")
    """The output directory. Cells that are finished there do not run again."""
    device: tuple[str, ...] = ("auto",)
    """auto, cpu, mps, cuda or cuda:N. run spreads its cells over several."""
    threads: int | None = None
    """CPU threads for each cell. Default: the cores divided by the jobs, at most 4."""
    video_dir: Path | None = None
    """Clips for the DMC tasks with video: a DAVIS directory, or video files."""
    controls: bool = True
    """Also score action-only, blind, untrained, stale-frame and oracle."""
    progress: bool = True
    """Print progress on standard error."""

    @classmethod
    def from_kwargs(cls, kwargs: dict[str, Any]) -> Self:
        """Validate a Python caller's keyword arguments. Raise `UsageError` for an invalid one."""
        from adjepa_bench.utils.validation import validate_dataclass  # `--help` needs no pydantic.

        devices = kwargs.get("device", cls.device)
        devices = devices if isinstance(devices, list | tuple) else [devices]
        return validate_dataclass(cls, kwargs | {"device": tuple(map(str, devices))}, "option")


@dataclass(frozen=True)
class RunOptions(ScoreOptions):
    """The options of `run`."""

    batches: int | None = None
    """Training batches, instead of the budget's. Such results stay off the leaderboards."""
    policy: str | None = None
    """The policy that collects the training data: uniform, smooth, expert, mixed, confounded or
    file.py:Class. Default: the task's own."""
    dataset: Path | None = None
    """Train on this .npz file or Minari dataset, instead of collected episodes."""
    log: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Stream each requested cell's losses and final scores to these."""
    jobs: int | None = None
    """Cells that run concurrently. Default: as many as the cores or the GPUs can serve."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The precision of training. auto is bfloat16 where the hardware supports it natively."""
    shard: str | None = None
    """i/n runs the cells whose index modulo n is i."""
    scheduler: str | None = None
    """The address of a Dask scheduler whose workers run the cells."""

    @classmethod
    def from_kwargs(cls, kwargs: dict[str, Any]) -> Self:
        """Validate a Python caller's keyword arguments, in which `log` may be one name or None."""
        return super().from_kwargs(kwargs | {"log": as_list(kwargs.get("log"))})

    def get_shard_slice(self) -> slice:
        """Return the slice of the cells that `shard` selects. Raise `UsageError` if invalid."""
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", (self.shard or "0/1").strip())
        if not match or int(match[1]) >= int(match[2]):
            raise UsageError(
                f"shard must be i/n with i from 0 to n-1, such as 0/4, not {self.shard!r}. "
                "Keep the original n when you resubmit some of the shards"
            )
        return slice(int(match[1]), None, int(match[2]))
