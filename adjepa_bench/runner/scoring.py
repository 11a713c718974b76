"""The scoring stage: score a trained model, and return the files of its cell."""

import hashlib
import platform
import time
from importlib import metadata
from typing import Any

from adjepa_bench.data.dataset import Dataset
from adjepa_bench.models.base import WorldModel
from adjepa_bench.models.weights import pack
from adjepa_bench.results.schema import CURVE_FILE, RESULT_FILE, WEIGHTS_FILE, Result, Timing
from adjepa_bench.results.score_specs import Missing
from adjepa_bench.runner.compute import Compute
from adjepa_bench.runner.seeding import set_global_seeds
from adjepa_bench.runner.trained import TrainedModel
from adjepa_bench.scores.evaluate import evaluate
from adjepa_bench.tasks.inspection import EnvMetadata

Files = dict[str, bytes]  # by file name

DECODER_FILE = "decoder.safetensors"
_LIBRARIES = ("adjepa-bench", "torch", "numpy", "gymnasium")


def get_library_versions(env_metadata: EnvMetadata) -> dict[str, str]:
    """Return `Result.versions`."""
    libraries = {name: metadata.version(name) for name in _LIBRARIES}
    return {"python": platform.python_version(), **libraries, **env_metadata.versions}


def score_trained_model(
    model: WorldModel,
    trained: TrainedModel,
    identity: dict[str, Any],
    compute: Compute,
    dataset: Dataset,
    eval_dataset: Dataset | None = None,
) -> Files:
    """Score `model`, which holds `trained.weights`, inside `open_cell`.

    Args:
        model: On the device of `compute`.
        trained: The output of the training stage.
        identity: The cell's `Result` fields.
        compute: Where the cell runs.
        dataset: The episodes of the training task.
        eval_dataset: The episodes of another task, on which to score.
    """
    start = time.perf_counter()
    set_global_seeds(dataset.seed)  # Scores must not depend on whether this process trained.
    evaluation = evaluate(model, dataset, compute.get_torch_device(), eval_dataset=eval_dataset)
    scores = evaluation.scores
    hardware = compute.get_hardware().model_copy(update={"precision": trained.hardware.precision})
    result = Result(
        **identity,
        scores={name: None if isinstance(v, Missing) else v for name, v in scores.items()},
        reasons={name: v.reason for name, v in scores.items() if isinstance(v, Missing)},
        weights_sha256=hashlib.sha256(trained.weights).hexdigest(),
        uses_reward=bool(model.uses_reward),
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        latent_size=evaluation.latent_size,
        factor_scores=evaluation.factor_scores,
        scoring=evaluation.scoring,
        training=trained.training,
        seconds=Timing(
            train=round(trained.seconds, 1), score=round(time.perf_counter() - start, 1)
        ),
        hardware=hardware,
        training_hardware=None if trained.hardware == hardware else trained.hardware,
        versions=get_library_versions(dataset.env_metadata),
    )
    files = {RESULT_FILE: result.to_json().encode(), WEIGHTS_FILE: trained.weights}
    if evaluation.decoder:  # It saves `diagnose` the fit. No score ever reads it.
        files[DECODER_FILE] = pack(evaluation.decoder.get_state(), {})
    return files | ({CURVE_FILE: trained.curve.encode()} if trained.curve else {})
