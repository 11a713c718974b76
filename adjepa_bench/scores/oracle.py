"""The control that reads the simulator: the true state, and the true dynamics."""

import torch
from torch import Tensor

from adjepa_bench.models.base import WorldModel
from adjepa_bench.models.state import State
from adjepa_bench.scores.evaluator import FeatureReader, ModelEvaluator
from adjepa_bench.scores.transitions import TransitionIndex


class Oracle(WorldModel):
    """Only a name for `OracleEvaluator`, since no model may see the factors."""

    version = 1


class OracleEvaluator(ModelEvaluator):
    """Its state is `controllable`."""

    def encode_rows(self, rows: TransitionIndex, actions: Tensor | None = None) -> Tensor:
        return rows.get("controllable").to(self.device)

    def predict_all_actions(self, rows: TransitionIndex, state: Tensor) -> Tensor:
        return state[:, None] + rows.get("counterfactuals").to(self.device)

    def predict_executed(self, rows: TransitionIndex, state: Tensor, step_count: int) -> Tensor:
        return rows.get("controllable", step_count).to(self.device)

    def get_executed_channel(self, rows: TransitionIndex, state: Tensor) -> Tensor:
        return rows.get("delta_controllable", 1).to(self.device)

    def predict_paths(
        self, state: State, plans: Tensor, read: FeatureReader, true_paths: Tensor | None = None
    ) -> Tensor:
        assert true_paths is not None
        paths = true_paths.to(self.device)
        start_rows = torch.arange(len(paths)).repeat_interleave(paths[0, ..., 0].numel())
        return read(paths.flatten(0, 2), start_rows.to(self.device)).unflatten(0, paths.shape[:3])


def make_evaluator(model: WorldModel, device: torch.device) -> ModelEvaluator:
    """Return the evaluator of `model`, which is on `device`."""
    return (OracleEvaluator if isinstance(model, Oracle) else ModelEvaluator)(model, device)
