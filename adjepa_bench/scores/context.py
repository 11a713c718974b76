"""What the score functions share: the decoders and the model's outputs, each computed once."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from adjepa_bench.centering import subtract_mean
from adjepa_bench.data.dataset import Dataset
from adjepa_bench.protocol import MAX_CONTEXT
from adjepa_bench.results.schema import FactorScores
from adjepa_bench.results.score_specs import Missing, Scores
from adjepa_bench.scores.decoder import Decoder
from adjepa_bench.scores.evaluator import ModelEvaluator
from adjepa_bench.scores.reduction import MAX_UNREDUCED_COUNT, FeatureReducer, WideFeatureReducer
from adjepa_bench.scores.standardizer import Standardizer
from adjepa_bench.scores.transitions import TransitionIndex
from adjepa_bench.tasks.episodes import sample_uniform_actions

NO_COUNTERFACTUALS = Missing("the environment has no counterfactual(actions) method")
NO_EFFECT = Missing("no action changes the controllable factors")
CONSTANT_STATE = Missing("the controllable factors are constant")

# Each random draw of the scores has a stream of its own, apart from the data's streams too.
_STREAMS = {"decoder actions": 101, "goal actions": 102, "effect plans": 103}


def make_rng(seed: int, stream: str) -> np.random.Generator:
    return np.random.default_rng([seed, _STREAMS[stream]])


class ScoringContext:
    """One model on one dataset. Tensors are on the model's device, and features are reduced.

    Args:
        evaluator: The model.
        dataset: The episodes on which it is scored.
        training_context: Its context on the training task, if `dataset` is of another task.
            Everything that is fitted then comes from that context.
    """

    def __init__(
        self,
        evaluator: ModelEvaluator,
        dataset: Dataset,
        training_context: ScoringContext | None = None,
    ):
        self.evaluator, self.dataset, self.device = evaluator, dataset, evaluator.device
        self.test_rows = TransitionIndex.of(dataset.get_split("test"))
        self.factor_scores: dict[str, FactorScores] = {}
        self.training_context = training_context

    def get_recorded(self, name: str, ahead: int = 0) -> Tensor:
        """Return the recorded array `name` at each test row, or `ahead` steps later: [N, ...]."""
        return self.test_rows.get(name, ahead).to(self.device)

    def resample_actions(self, window_count: int, stream: str) -> Tensor:
        """Return uniform actions for `window_count` windows: [window_count, context - 1, ...]."""
        actions = sample_uniform_actions(
            self.dataset.env_metadata.action_space,
            (window_count, MAX_CONTEXT - 1),
            make_rng(self.dataset.seed, stream),
        )
        return torch.from_numpy(actions)[:, : self.evaluator.model.context - 1]

    @cached_property
    def reducer(self) -> FeatureReducer:
        if self.training_context:
            return self.training_context.reducer
        rows, evaluator = self._decoder_rows, self.evaluator
        batches = evaluator.iterate_batches(rows)
        if evaluator.feature_count <= MAX_UNREDUCED_COUNT:
            return FeatureReducer()
        state = Standardizer(self._decoder_state)(self._decoder_state)

        def iterate_features() -> Iterator[tuple[Tensor, Tensor]]:
            for indices in batches:
                encoded = evaluator.encode_rows(rows[indices], self._decoder_actions[indices])
                yield evaluator.get_features(encoded), state[indices]

        return WideFeatureReducer(iterate_features())

    @cached_property
    def decoder(self) -> Decoder:
        """It sees no executed action, so it cannot learn what an action does."""
        if self.training_context:
            return self.training_context.decoder
        return self._fit_decoder(self._decoder_features)

    @cached_property
    def executed_decoder(self) -> Decoder:
        """Fitted with the executed actions. No ranked score reads it."""
        if self.training_context:
            return self.training_context.executed_decoder
        if self.evaluator.model.context > 1:
            features = self.encode(self._decoder_rows)
            if not torch.equal(features, self._decoder_features):
                return self._fit_decoder(features)
        return self.decoder

    @cached_property
    def features(self) -> Tensor:
        """Of the test rows, with their executed actions: [N, d]."""
        return self.encode(self.test_rows)

    @cached_property
    def predictions(self) -> dict[str, Tensor]:
        """From each test row, by name.

        `candidates` [N, K, d] is the prediction for each candidate action. The others are [N, d]
        and for the executed action: `executed` is the prediction, `centered` is that less the mean
        of `candidates`, and `channel` is the model's own channel.
        """
        evaluator = self.evaluator

        def predict(indices: np.ndarray) -> dict[str, Tensor]:
            rows = self.test_rows[indices]
            state = evaluator.encode_rows(rows)
            return {
                "candidates": self.reducer(evaluator.predict_all_actions(rows, state)),
                "executed": self.reducer(evaluator.predict_executed(rows, state, 1)),
                "channel": self.reducer(evaluator.get_executed_channel(rows, state)),
            }

        outputs = evaluator.map_batches(predict, self.test_rows, len(evaluator.candidates))
        centered = subtract_mean(outputs["executed"][:, None], outputs["candidates"])[:, 0]
        return outputs | {"centered": centered}

    def encode(self, rows: TransitionIndex, actions: Tensor | None = None) -> Tensor:
        """Return the features [N, d] of `rows`, by default with their executed actions."""

        def encode_batch(indices: np.ndarray) -> dict[str, Tensor]:
            state = self.evaluator.encode_rows(
                rows[indices], None if actions is None else actions[indices]
            )
            return {"features": self.reducer(self.evaluator.get_features(state))}

        return self.evaluator.map_batches(encode_batch, rows)["features"]

    @cached_property
    def inferred_actions(self) -> Tensor | None:
        """The model's estimate of each decoder row's actions, if it beats a constant estimate.

        Arbitrary labels for the changes in a frame match some of the true actions by chance, and
        the decoder would then learn the dynamics of those.
        """
        if self.training_context:
            return self.training_context.inferred_actions
        rows, evaluator, model = self._decoder_rows, self.evaluator, self.evaluator.model
        if model.context == 1 or not model.overrides("infer_actions"):
            return None

        def infer(indices: np.ndarray) -> dict[str, Tensor]:
            window = rows.episode[indices], rows.time[indices], model.context
            return {"actions": evaluator.infer_actions(rows.episodes.get_window(*window)[0])}

        actions = evaluator.map_batches(infer, rows)["actions"]
        executed = rows.episodes.get_recent_actions(rows.episode, rows.time, model.context - 1)
        is_real = rows.time[:, None] + np.arange(1 - model.context, 0) >= 0
        estimates, targets = (
            model.spec.action_vectors(a.cpu()[is_real]) for a in (actions, executed)
        )
        is_informative = (estimates - targets).square().mean() < targets.var(0).mean()
        return actions if is_informative else None

    @cached_property
    def _decoder_rows(self) -> TransitionIndex:
        return TransitionIndex.of(self.dataset.get_split("decoder"), ahead=0)

    @cached_property
    def _decoder_actions(self) -> Tensor:
        """For each decoder row, the actions that replace the executed ones, padding included."""
        if self.inferred_actions is None:
            return self.resample_actions(len(self._decoder_rows), "decoder actions")
        return self.inferred_actions

    @cached_property
    def _decoder_features(self) -> Tensor:
        return self.encode(self._decoder_rows, self._decoder_actions)

    @cached_property
    def _decoder_state(self) -> Tensor:
        return self._decoder_rows.get("controllable").to(self.device)

    def _fit_decoder(self, features: Tensor) -> Decoder:
        step_count, episode = self.dataset.budget.decoder_steps, self._decoder_rows.episode
        return Decoder(features, self._decoder_state, episode, step_count, self.dataset.seed)


ScoreFunction = Callable[[ScoringContext], Scores]
SCORE_FUNCTIONS: list[ScoreFunction] = []


def register_scores(function: ScoreFunction) -> ScoreFunction:
    """Decorate a function, in any module of this package, whose scores every result gets."""
    SCORE_FUNCTIONS.append(function)
    return function
