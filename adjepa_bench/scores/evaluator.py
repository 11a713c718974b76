"""Calls to the model under test, in bounded batches and with every output checked."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_structure

from adjepa_bench.centering import candidate_actions
from adjepa_bench.errors import ModelError
from adjepa_bench.models.base import WorldModel
from adjepa_bench.models.state import State, clone_state, list_tensors, select_rows
from adjepa_bench.protocol import MAX_FEATURE_COUNT
from adjepa_bench.scores.transitions import TransitionIndex

# From features [N, D] and the row of the start state that each came from [N], a tensor [N, ...].
FeatureReader = Callable[[Tensor, Tensor], Tensor]

_MAX_OBSERVATION_BYTES = 2**24  # in one call
_MAX_STATE_VALUES = 2**22  # in one call
_MAX_ROWS = {"cpu": 2048}  # in one call; larger batches fall out of a CPU's cache
_MAX_ROWS_ON_ACCELERATOR = 8192


class ModelEvaluator:
    """Takes inputs on any device. States stay as the model made them, and on its device.

    Features are float32 [B, D] on that device. The model always receives copies, so one that works
    in place cannot change what it is scored on.
    """

    def __init__(self, model: WorldModel, device: torch.device):
        self.model, self.device = model.eval(), device
        self.candidates = candidate_actions(model.spec.action_space)
        self.feature_count = 0
        self._feature_shape: tuple[int, ...] | None = None
        self._feature_dtype = torch.float32
        self._state_size = 0
        self._checksums: dict[str, Tensor] = {}

    def map_batches(
        self,
        function: Callable[[np.ndarray], dict[str, Tensor]],
        rows: TransitionIndex,
        fan_out: int = 1,
    ) -> dict[str, Tensor]:
        """Gather `function(indices)` over batches of `rows`, as tensors [N, ...] in row order.

        `fan_out` is the number of predictions that `function` makes at once for each row.
        """
        outputs: dict[str, Tensor] = {}
        for indices in self.iterate_batches(rows, fan_out):
            destination = torch.from_numpy(indices).to(self.device)
            for name, values in function(indices).items():
                if name not in outputs:
                    outputs[name] = values.new_empty((len(rows), *values.shape[1:]))
                outputs[name][destination] = values
        self.check_finite()
        return outputs

    def iterate_batches(self, rows: TransitionIndex, fan_out: int = 1) -> Iterator[np.ndarray]:
        if not self.feature_count:
            self.get_features(self.encode_rows(rows[:1]))
        return rows.iterate_batches(self.get_batch_size(fan_out))

    def get_batch_size(self, fan_out: int = 1) -> int:
        space = self.model.spec.observation_space
        window_bytes = math.prod(space.shape) * np.dtype(space.dtype).itemsize * self.model.context
        row_limit = min(
            _MAX_ROWS.get(self.device.type, _MAX_ROWS_ON_ACCELERATOR),
            _MAX_STATE_VALUES // max(self._state_size, self.feature_count, 1),
        )
        return max(min(row_limit // fan_out, _MAX_OBSERVATION_BYTES // window_bytes), 1)

    def check_finite(self) -> None:
        """Raise `ModelError` if any output so far was not finite. This waits for the device."""
        for method, checksum in self._checksums.items():
            if not checksum.isfinite():
                raise ModelError(f"{method} returned NaN or infinite values")

    def encode(self, obs: Tensor, actions: Tensor) -> State:
        state = self._call("encode", obs, actions)
        tensors = list_tensors(state)
        for tensor in tensors or [state]:
            if not isinstance(tensor, Tensor) or tensor.shape[:1] != (len(obs),):
                raise ModelError(
                    f"encode returned {_describe(tensor)}. It must return a tensor [B, ...] with "
                    f"B = {len(obs)}, or a tuple or dict of them"
                )
        self._state_size = sum(tensor[0].numel() for tensor in tensors)
        return clone_state(state)

    def infer_actions(self, obs: Tensor) -> Tensor:
        """Return the model's estimate of the actions in `obs`: [B, context - 1, ...]."""
        actions, space = self._call("infer_actions", obs), self.model.spec.action_space
        _check_shape("infer_actions", actions, (len(obs), obs.shape[1] - 1, *space.shape))
        low, high = (0, space.n - 1) if self.model.spec.discrete else (space.low, space.high)
        # Actions are float32, and a float64 bound such as 0.4 rounds to just outside the space.
        values = actions.cpu().float().numpy()
        converted = actions.to(self.candidates.dtype)
        if not ((np.float32(low) <= values) & (values <= np.float32(high))).all() or (
            self.model.spec.discrete and (converted != actions).any()
        ):
            raise ModelError(f"infer_actions returned actions outside {space}")
        return converted

    def predict(self, state: State, action: Tensor, indices: Tensor | None = None) -> State:
        """Predict from `state`, or from its rows `indices`, with one `action` for each."""
        state = (
            clone_state(state) if indices is None else select_rows(state, indices.to(self.device))
        )
        structure, shapes = tree_structure(state), [t.shape for t in list_tensors(state)]
        with torch.no_grad():
            predicted = self.model.predict(state, action.to(self.device, copy=True))
        try:
            tensors = structure.flatten_up_to(predicted)  # which also orders a dict's keys
        except ValueError as error:
            raise ModelError(
                f"predict must return the structure that encode does: {error}"
            ) from error
        for tensor, shape in zip(tensors, shapes, strict=True):
            _check_shape("predict", tensor, shape)
        return structure.unflatten(tensors)

    def get_features(self, state: State, source: str = "encode") -> Tensor:
        """Return the features [B, D] of a `state` that the method `source` returned."""
        batch_size = len(list_tensors(state)[0])
        if self.model.overrides("get_features"):
            features, source = self._call("get_features", state), f"get_features after {source}"
        else:
            features = self.model.get_features(state)
        if self._feature_shape is None and isinstance(features, Tensor):
            self._feature_shape, self._feature_dtype = features.shape[1:], features.dtype
            self.feature_count = math.prod(self._feature_shape)
            if not 1 <= self.feature_count <= MAX_FEATURE_COUNT:
                raise ModelError(
                    f"{source} returned {self.feature_count} values for each row; the limit is 1 "
                    f"to {MAX_FEATURE_COUNT}. Define get_features to select what the scores read"
                )
        return self._flatten_features(source, features, (batch_size,))

    def get_channel(self, state: State, action: Tensor) -> Tensor:
        """Return the model's own channel for one `action` in each row: [B, D]."""
        channel = self._call("channel", state, action[:, None])
        return self._flatten_features("channel", channel, (len(action), 1))

    def project(self, features: Tensor) -> Tensor:
        """Apply the model's `project` to `features` [N, D]."""
        if not self.model.overrides("project"):
            return features
        parts = []
        for part in features.split(self.get_batch_size()):
            shaped = part.view(len(part), *self._feature_shape or ()).to(self._feature_dtype)
            parts.append(
                self._flatten_features("project", self._call("project", shaped), (len(part),))
            )
        return torch.cat(parts)

    # The oracle overrides the methods below with the simulator's values, so they name their rows.

    def encode_rows(self, rows: TransitionIndex, actions: Tensor | None = None) -> State:
        """Encode the windows that end at `rows`, by default with their executed actions."""
        obs, executed = rows.episodes.get_window(rows.episode, rows.time, self.model.context)
        return self.encode(obs, executed if actions is None else actions)

    def predict_all_actions(self, rows: TransitionIndex, state: State) -> Tensor:
        """Return the predicted features for each candidate action: [B, K, D]."""
        count = len(self.candidates)
        actions = self.candidates.expand(len(rows), *self.candidates.shape).flatten(0, 1)
        predicted = self.predict(state, actions, torch.arange(len(rows)).repeat_interleave(count))
        return self.get_features(predicted, "predict").unflatten(0, (len(rows), count))

    def predict_executed(self, rows: TransitionIndex, state: State, step_count: int) -> Tensor:
        """Return the features after the next `step_count` executed actions, open loop: [B, D]."""
        for step in range(step_count):
            state = self.predict(state, rows.get("actions", step))
        return self.get_features(state, "predict")

    def get_executed_channel(self, rows: TransitionIndex, state: State) -> Tensor:
        return self.get_channel(state, rows.get("actions"))

    def predict_paths(
        self, state: State, plans: Tensor, read: FeatureReader, true_paths: Tensor | None = None
    ) -> Tensor:
        """Roll `state` along `plans` [B, P, H, ...], and `read` each step: [B, P, H, ...].

        Only the oracle uses `true_paths` [B, P, H, C].
        """
        batch_size, plan_count = plans.shape[:2]
        start_rows = torch.arange(batch_size)  # of each row of `state`
        state_rows = start_rows.repeat_interleave(plan_count)  # of each plan
        path = []
        for actions in plans.flatten(0, 1).unbind(1):
            if self.model.spec.discrete:  # Plans with the same prefix share their predictions.
                action_count = len(self.candidates)
                pairs, state_rows = (state_rows * action_count + actions).unique(
                    return_inverse=True
                )
                parents, actions = pairs // action_count, pairs % action_count
            else:
                parents, state_rows = state_rows, torch.arange(len(actions))
            state, start_rows = self.predict(state, actions, parents), start_rows[parents]
            values = read(self.get_features(state, "predict"), start_rows.to(self.device))
            path.append(values[state_rows.to(self.device)])
        return torch.stack(path, dim=1).unflatten(0, (batch_size, plan_count))

    @torch.no_grad()
    def _call(self, method: str, *inputs: State) -> Any:
        copies = [
            x.to(self.device, copy=True) if isinstance(x, Tensor) else clone_state(x)
            for x in inputs
        ]
        return getattr(self.model, method)(*copies)

    def _flatten_features(self, method: str, features: Any, batch_shape: tuple[int, ...]) -> Tensor:
        _check_shape(method, features, (*batch_shape, *(self._feature_shape or ())))
        if not features.is_floating_point():
            raise ModelError(f"{method} must return a float tensor, not {features.dtype}")
        features = (
            features.detach().reshape(batch_shape[0], -1).to(self.device, torch.float32, copy=True)
        )
        # A sum is NaN or infinite if any term is. Reading it only later lets a GPU run ahead.
        self._checksums[method] = self._checksums.get(method, 0) + 0 * features.sum()
        return features


def _describe(output: Any) -> str:
    return f"shape {list(output.shape)}" if isinstance(output, Tensor) else type(output).__name__


def _check_shape(method: str, output: Any, expected_shape: Sequence[int]) -> None:
    if not isinstance(output, Tensor) or output.shape != tuple(expected_shape):
        raise ModelError(f"{method} returned {_describe(output)}, not {list(expected_shape)}")
