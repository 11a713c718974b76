"""What a model must satisfy to be scored. `check`, `run`, `score` and `verify` all use this."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from adjepa_bench.data.dataset import Dataset
from adjepa_bench.errors import ModelError
from adjepa_bench.models.base import WorldModel
from adjepa_bench.models.modes import preserve_modes
from adjepa_bench.scores.evaluator import ModelEvaluator
from adjepa_bench.scores.oracle import Oracle
from adjepa_bench.scores.transitions import TransitionIndex

Outputs = dict[str, Tensor]  # [B, D] by method

ADVICE = {
    "shapes": (
        "encode returns a state [B, ...], predict one of the same shapes, and channel [B, K, ...]: "
        "finite floats. spec.action_vectors takes either kind of action."
    ),
    "determinism": (
        "In evaluation, return the mean instead of a sample, keep no state between calls, and hold "
        "any candidate actions in a buffer. self.training distinguishes the two modes."
    ),
    "independent rows": (
        "In evaluation, take no mean, norm or softmax over axis 0, let BatchNorm use its running "
        "statistics, and give a recurrent layer batch_first=True."
    ),
    "single row": "A batch can have one row, which a bare squeeze() breaks. Name the axis.",
    "save and load": (
        "Everything that training or __init__ draws or changes must be in state_dict(): use "
        "nn.Parameter, register_buffer and nn.ModuleList, not plain tensors, arrays and lists, or "
        "return them from get_extra_state."
    ),
}

_BATCH_SIZE = 16
# Of the largest output. It applies where both calls have the same shapes and so the same kernels.
_STRICT_TOLERANCE = 1e-4
# Of the output's norm. Other batch shapes round differently, and a model may run in bfloat16.
_ROUNDING_TOLERANCE = 0.1


class ContractChecker:
    """Each check raises `ModelError` with the problem. `ADVICE` has the remedies."""

    def __init__(self, model: WorldModel, dataset: Dataset, device: torch.device):
        self._model, self._device = model, device
        rows = TransitionIndex.of(dataset.get_split("validation"))
        # Evenly spaced, so that they differ. The second half replaces rows of the first.
        indices = np.linspace(0, len(rows) - 1, 2 * _BATCH_SIZE).astype(int)
        self._rows = rows[np.concatenate([indices[::2], indices[:0:-2]])]

    @property
    def checks(self) -> dict[str, Callable[[], None]]:
        return {
            "shapes": self.check_shapes,
            "determinism": self.check_determinism,
            "independent rows": self.check_independent_rows,
            "single row": self.check_single_row,
        }

    def check_shapes(self) -> None:
        self.compute_outputs()

    def check_single_row(self) -> None:
        self.compute_outputs(np.arange(1))

    def check_determinism(self) -> None:
        expected = self.compute_outputs()
        self.compute_outputs(np.arange(_BATCH_SIZE, 2 * _BATCH_SIZE))
        _check_equal(self.compute_outputs(), expected, "differs between two calls")

    def check_independent_rows(self) -> None:
        problem, expected = "changes with the other rows of its batch", self.compute_outputs()
        rng, all_indices = np.random.default_rng(0), np.arange(_BATCH_SIZE)
        is_in_half = rng.permutation(_BATCH_SIZE) % 2 == 0
        for is_kept in (is_in_half, ~is_in_half):
            outputs = self.compute_outputs(all_indices + _BATCH_SIZE * ~is_kept)
            _check_equal(_select(outputs, is_kept), _select(expected, is_kept), problem)
        # Replacing rows does not reveal a dependence on a row's index or on the batch size.
        indices = rng.permutation(_BATCH_SIZE)[: _BATCH_SIZE // 2]
        outputs, expected = self.compute_outputs(indices), _select(expected, indices)
        # Rounding can dominate a small channel, or flip the argmax of `infer_actions`.
        for method in ("encode", "predict"):
            error = (outputs[method] - expected[method]).norm()
            if error > _ROUNDING_TOLERANCE * expected[method].norm():
                raise ModelError(f"{method} {problem}")

    def check_reloaded(self, reloaded: WorldModel) -> None:
        outputs = self.compute_outputs(model=reloaded)
        _check_equal(outputs, self.compute_outputs(), "differs after saving and loading")

    def compute_outputs(
        self, indices: np.ndarray | None = None, model: WorldModel | None = None
    ) -> Outputs:
        model = self._model if model is None else model
        rows = self._rows[np.arange(_BATCH_SIZE) if indices is None else indices]
        with preserve_modes(model):
            evaluator = ModelEvaluator(model, self._device)
            state = evaluator.encode_rows(rows)
            outputs = {
                "encode": evaluator.get_features(state),
                "predict": evaluator.predict_executed(rows, state, 1),
                "channel": evaluator.get_executed_channel(rows, state),
            }
            evaluator.check_finite()
            if model.context > 1 and model.overrides("infer_actions"):
                obs, _ = rows.episodes.get_window(rows.episode, rows.time, model.context)
                outputs["infer_actions"] = evaluator.infer_actions(obs).flatten(1).float()
        return outputs


def check_model_contract(model: WorldModel, dataset: Dataset, device: torch.device) -> None:
    """Raise `ModelError`, with advice, if `model` cannot be scored. Its modes are preserved."""
    if not isinstance(model, Oracle):
        for name, check in ContractChecker(model, dataset, device).checks.items():
            with _add_advice(name):
                check()


def check_reloaded_model(
    model: WorldModel, reloaded: WorldModel, dataset: Dataset, device: torch.device
) -> None:
    """Raise `ModelError`, with advice, unless `reloaded` gives the outputs of `model`."""
    if isinstance(model, Oracle):
        return
    try:
        with _add_advice("save and load"):
            ContractChecker(model, dataset, device).check_reloaded(reloaded)
    except ModelError:
        check_model_contract(model, dataset, device)  # Randomness would be the real cause.
        raise


@contextmanager
def _add_advice(check_name: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{error}. {ADVICE[check_name]}") from error


def _select(outputs: Outputs, selection: np.ndarray) -> Outputs:
    return {method: values[selection] for method, values in outputs.items()}


def _check_equal(outputs: Outputs, expected: Outputs, problem: str) -> None:
    magnitudes = {method: float(values.abs().max()) for method, values in expected.items()}
    action_magnitude = magnitudes.pop("infer_actions", 0)
    for method, values in expected.items():
        magnitude = max(magnitudes.values()) if method in magnitudes else action_magnitude
        if (outputs[method] - values).abs().max() > _STRICT_TOLERANCE * magnitude:
            raise ModelError(f"{method} {problem}")
