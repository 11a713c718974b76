"""A small network from the features of real observations to the true state."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from adjepa_bench.scores.standardizer import Standardizer

_HIDDEN_SIZE = 128
_BATCH_SIZE = 256
_LEARNING_RATE = 1e-2
# Without noise, a decoder of wide features depends on directions that real features hardly use,
# and magnifies any error in a prediction. With it, narrow features are blurred.
_INPUT_NOISE_STD = 0.25
_MAX_NOISELESS_SIZE = 32
_NOISE_POOL_SIZE = 4096  # rows, drawn once: drawing at each step costs as much as the step
_MIN_RELEVANCE = 0.01
_VALIDATION_INTERVAL = 50  # steps
# Checkpoints average about this fraction of the steps so far. Otherwise the optimizer's noise on
# a feature that only logs actions would look like an effect, and match the true one by chance.
_AVERAGED_FRACTION = 0.1
_HELD_OUT_INTERVAL = 5  # one episode in so many selects the checkpoint and the fit
_MAX_ROWS = 4096  # in one call


class _Network(nn.Module):
    """An MLP beside a linear map. Both start at zero, which decodes the mean state."""

    def __init__(self, input_scale: Tensor, output_size: int, generator: torch.Generator):
        super().__init__()
        self.input_scale = input_scale
        sizes = (len(input_scale), _HIDDEN_SIZE, _HIDDEN_SIZE, output_size)
        self.layers = nn.ModuleList(
            nn.utils.skip_init(nn.Linear, *sizes[i : i + 2]) for i in range(3)
        )
        for layer, bound in zip(self.layers, (sizes[0] ** -0.5, sizes[1] ** -0.5, 0), strict=True):
            for parameter in layer.parameters():
                nn.init.uniform_(parameter, -bound, bound, generator)
        self.linear = nn.Parameter(torch.zeros(len(input_scale), output_size))
        self.to(input_scale.device)

    def forward(self, inputs: Tensor) -> Tensor:
        first, second, last = self.layers
        inputs = inputs * self.input_scale
        return last(F.silu(second(F.silu(first(inputs))))) + inputs @ self.linear


@dataclass(frozen=True)
class _Fit:
    network: _Network
    noise_std: float
    held_out_error: float


class Decoder:
    """Fitted on `features` [N, D] and `state` [N, C], with the `episode` [N] of each row."""

    def __init__(
        self, features: Tensor, state: Tensor, episode: np.ndarray, step_count: int, seed: int
    ):
        self._standardize_features, self.units = Standardizer(features), Standardizer(state)
        self._network: _Network | None = None
        inputs, targets = self._standardize_features(features), self.units(state)
        if inputs.shape[1] and targets.shape[1]:
            is_held_out = torch.from_numpy(episode % _HELD_OUT_INTERVAL == 0).to(inputs.device)
            with torch.enable_grad():
                self._network = _Trainer(
                    inputs, targets, is_held_out, step_count, seed
                ).select_fit()

    @torch.no_grad()
    def decode_standardized(self, features: Tensor) -> Tensor:
        """[N, D] -> the factors that vary, in standard deviations from their means."""
        if self._network is None:
            return features.new_zeros(len(features), len(self.units.varying_columns))
        parts = features.split(_MAX_ROWS)
        return torch.cat([self._network(self._standardize_features(part)) for part in parts])

    def decode(self, features: Tensor) -> Tensor:
        """[N, D] -> `controllable` [N, C] in its own units."""
        return self.units.invert(self.decode_standardized(features))

    def get_state(self) -> dict[str, Any]:
        """Return the tensors from which `from_state` rebuilds this decoder, in nested dicts."""
        state = {"feature_units": vars(self._standardize_features), "units": vars(self.units)}
        if network := self._network:
            state["network"] = {"input_scale": network.input_scale, **network.state_dict()}
        return state

    @classmethod
    def from_state(cls, state: dict[str, Any], device: torch.device) -> Decoder:
        def restore_units(attributes: dict[str, Tensor]) -> Standardizer:
            units = Standardizer.__new__(Standardizer)
            vars(units).update(attributes, varying_columns=attributes["varying_columns"].to(device))
            return units

        decoder = cls.__new__(cls)
        decoder._standardize_features = restore_units(state["feature_units"])
        decoder.units, decoder._network = restore_units(state["units"]), None
        if weights := dict(state.get("network", {})):
            input_scale, size = weights.pop("input_scale"), len(decoder.units.varying_columns)
            decoder._network = _Network(input_scale.to(device), size, torch.Generator())
            decoder._network.load_state_dict(weights)
        return decoder


class _Trainer:
    def __init__(
        self, inputs: Tensor, targets: Tensor, is_held_out: Tensor, step_count: int, seed: int
    ):
        self._inputs, self._targets = inputs[~is_held_out], targets[~is_held_out]
        self._held_out = inputs[is_held_out], targets[is_held_out]
        self._step_count, self._device = step_count, inputs.device
        # On the CPU, so that every device draws the same numbers.
        self._generator = torch.Generator().manual_seed(seed)
        pool_shape = (_NOISE_POOL_SIZE + _BATCH_SIZE, inputs.shape[1])
        self._noise_pool = torch.randn(pool_shape, generator=self._generator).to(self._device)

    def select_fit(self) -> _Network:
        """Return the network with the lowest held-out error."""
        unit_scale = torch.ones_like(self._inputs[0])
        noise_stds = (0.0, _INPUT_NOISE_STD) if len(unit_scale) > _MAX_NOISELESS_SIZE else (0.0,)
        fits = [self._fit(unit_scale, noise_std) for noise_std in noise_stds]
        best = min(fits, key=lambda fit: fit.held_out_error)
        # Uninformative features add their own noise to the output. A last fit scales them down.
        if (relevance := self._compute_relevance(best.network)).min() < _MIN_RELEVANCE:
            fits.append(self._fit(relevance, best.noise_std))
        return min(fits, key=lambda fit: fit.held_out_error).network

    def _compute_relevance(self, network: _Network) -> Tensor:
        """Return the outputs' mean squared gradient for each input [D], scaled to at most 1."""
        inputs = self._inputs[:: len(self._inputs) // _MAX_ROWS + 1].clone().requires_grad_()
        outputs = network(inputs)
        # With random weights on the outputs, one backward pass estimates the sum over all of them.
        weights = torch.randn(outputs.shape, generator=self._generator).to(self._device)
        relevance = torch.autograd.grad(outputs, inputs, weights)[0].square().mean(0)
        return relevance / relevance.max().clamp(min=1e-30)

    def _fit(self, input_scale: Tensor, noise_std: float) -> _Fit:
        step_count, generator = self._step_count, self._generator
        network = _Network(input_scale, self._targets.shape[1], generator)
        average = copy.deepcopy(network).requires_grad_(False)
        parameters, averages = list(network.parameters()), list(average.parameters())
        optimizer = torch.optim.AdamW(parameters, _LEARNING_RATE, fused=True)
        batches = torch.randint(len(self._inputs), (step_count, _BATCH_SIZE), generator=generator)
        offsets = torch.randint(_NOISE_POOL_SIZE, (step_count,), generator=generator).tolist()
        checkpoints = [self._make_checkpoint(average)]
        for step, (batch, offset) in enumerate(zip(batches.to(self._device), offsets, strict=True)):
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / step_count)
            optimizer.zero_grad()
            inputs = self._inputs.index_select(0, batch)
            if noise_std:
                inputs.add_(self._noise_pool[offset : offset + _BATCH_SIZE], alpha=noise_std)
            F.mse_loss(network(inputs), self._targets.index_select(0, batch)).backward()
            optimizer.step()
            with torch.no_grad():
                torch._foreach_lerp_(averages, parameters, 1 / (1 + _AVERAGED_FRACTION * step))  # type: ignore[arg-type]
            if (step + 1) % _VALIDATION_INTERVAL == 0:
                checkpoints.append(self._make_checkpoint(average))
        weights, error = min(checkpoints, key=lambda checkpoint: float(checkpoint[1]))
        average.load_state_dict(weights)
        return _Fit(average, noise_std, float(error))

    @torch.no_grad()
    def _make_checkpoint(self, network: _Network) -> tuple[dict[str, Tensor], Tensor]:
        """Return a copy of the weights, and their held-out error."""
        inputs, targets = self._held_out
        weights = {name: value.clone() for name, value in network.state_dict().items()}
        return weights, F.mse_loss(network(inputs), targets)
