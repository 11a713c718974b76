"""The output of the training stage, which is the input of the scoring stage."""

from dataclasses import dataclass
from pathlib import Path

import torch

from adjepa_bench.errors import UsageError
from adjepa_bench.models.weights import pack, unpack
from adjepa_bench.results.schema import CURVE_FILE, WEIGHTS_FILE, Hardware, Result, Training
from adjepa_bench.utils.files import write_atomic


@dataclass(frozen=True)
class TrainedModel:
    """A model's weights, and the record of the training that produced them."""

    weights: bytes  # the weights file
    training: Training
    hardware: Hardware
    seconds: float = 0.0
    curve: str = ""  # the curve file; empty if nothing was logged
    # Set for weights that were saved with no check that they hold the whole model.
    expected_separation: float | None = None

    @classmethod
    def from_result(cls, result: Result, directory: Path) -> TrainedModel:
        """Read the training stage of the cell whose files are in `directory`."""
        curve_path = directory / CURVE_FILE
        is_unchecked = result.schema_version == 1
        return cls(
            (directory / WEIGHTS_FILE).read_bytes(),
            result.training,
            result.training_hardware or result.hardware,
            result.seconds.train,
            curve_path.read_bytes().decode() if curve_path.exists() else "",
            result.scores.get("separation") if is_unchecked else None,
        )

    def save(self, path: Path, training_key: str) -> None:
        """Write this to `path`, so that an interruption during scoring loses no training."""
        metadata = {
            "training_key": training_key,
            "training": self.training.model_dump(),
            "hardware": self.hardware.model_dump(),
            "seconds": self.seconds,
            "curve": self.curve,
        }
        weights = torch.frombuffer(bytearray(self.weights), dtype=torch.uint8)
        write_atomic(path, pack({"weights": weights}, metadata))

    @classmethod
    def load(cls, path: Path, training_key: str) -> TrainedModel | None:
        """Return what `save` wrote under `training_key`, or None if `path` holds anything else."""
        try:
            tensors, metadata = unpack(path)
        except UsageError:
            return None
        if metadata.get("training_key") != training_key:
            return None
        return cls(
            tensors["weights"].numpy().tobytes(),
            Training(**metadata["training"]),
            Hardware(**metadata["hardware"]),
            metadata["seconds"],
            metadata["curve"],
        )
