"""What all adapters share: the check for the extra, the size flags and the checkpoint flag."""

import hashlib
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveInt

from adjepa_bench import Spec, UsageError, WorldModel

_HASH_LENGTH = 12


@dataclass(frozen=True, kw_only=True)
class Preset:
    """The settings of one `size`. Each adapter adds those of its network."""

    learning_rate: float
    batch_size: int  # windows


class Adapter(WorldModel):
    """Wraps a library's model, which is either built at a preset size or read from a checkpoint."""

    presets: ClassVar[dict[str, Any]]
    selection = "last"  # as the libraries' own training scripts do

    @dataclass
    class Config:
        libraries: ClassVar[tuple[str, ...]] = ("stable_worldmodel", "transformers", "hydra")

        size: Literal["small", "published"] = "small"
        """The network and its training settings. `small` trains on one CPU core."""
        learning_rate: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
        """The peak learning rate. Default: that of the size."""
        batch_size: PositiveInt | None = None
        """Windows in a batch. Default: that of the size, or fewer if the budget requires it."""
        checkpoint: str | None = None
        """The path of a checkpoint in the library's own format. The model is then not trained."""
        checkpoint_hash: str | None = None
        """Computed from the checkpoint's files, so that a result identifies their contents."""

        def __post_init__(self) -> None:
            if missing := [name for name in self.libraries if find_spec(name) is None]:
                raise UsageError(
                    f"this model needs the adapters extra ({missing[0]} is not installed). In the "
                    'adjepa-bench directory, run: python -m pip install ".[adapters]"'
                )
            if self.checkpoint is None and self.checkpoint_hash is not None:
                raise UsageError("checkpoint_hash is set, but checkpoint is not")
            if self.checkpoint is not None:
                actual = _hash_files(self.list_checkpoint_files(Path(self.checkpoint).expanduser()))
                if self.checkpoint_hash not in (None, actual):
                    raise UsageError(
                        f"{self.checkpoint} has changed: its hash is {actual}, but checkpoint_hash "
                        f"is {self.checkpoint_hash}"
                    )
                self.checkpoint_hash = actual

        @staticmethod
        def list_checkpoint_files(path: Path) -> list[Path]:
            """Return the files of the checkpoint at `path`. Raise `UsageError` if there is none."""
            raise NotImplementedError

    def __init__(self, spec: Spec, config: Any = None):
        super().__init__(spec, config)
        self.preset = self.presets[self.config.size]
        self.learning_rate = self.config.learning_rate or self.preset.learning_rate
        self.checkpoint_path = None
        if self.config.checkpoint is not None:
            self.checkpoint_path = Path(self.config.checkpoint).expanduser()
            self.is_trained = _return_false  # type: ignore[method-assign]

    def set_window(self, context: int, horizon: int) -> None:
        """Set the shape of a training window, and the batch size that the budget allows for it."""
        self.context, self.horizon = context, horizon
        max_batch_size = self.spec.budget.frames // (context + horizon)
        self.batch_size = self.config.batch_size or min(self.preset.batch_size, max_batch_size)


def _return_false() -> bool:
    return False


def _hash_files(paths: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:_HASH_LENGTH]
