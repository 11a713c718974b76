"""Digest what a freshly built model computes, to detect edits outside of its source files."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from adjepa_bench.data.sampler import Batch
from adjepa_bench.models.base import Spec, WorldModel
from adjepa_bench.models.step import get_loss_terms
from adjepa_bench.protocol import MAX_CONTEXT
from adjepa_bench.results.schema import ModelBehavior
from adjepa_bench.runner.compute import Compute
from adjepa_bench.runner.seeding import set_global_seeds
from adjepa_bench.utils.hashing import hash_json

_SEED = 0
_BATCH_SIZE = 4
_MAX_HORIZON = 1000
_MAX_LOSS_TERMS = 32
_FLOAT32_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-4, 3e-2
_TRAINING_ATTRIBUTES = (
    "context",
    "uses_reward",
    "horizon",
    "batch_size",
    "learning_rate",
    "gradient_clip",
    "selection",
    "selection_start",
)


def measure_behavior(
    model_class: type[WorldModel], spec: Spec, config: Any
) -> ModelBehavior | None:
    """Build the model on the CPU under a fixed seed, and digest it on a synthetic batch.

    The model is built twice. Whatever differs between the two, such as a timestamp or a draw from
    an unseeded generator, is left out.

    Returns:
        The digest, or None if the model cannot be built. Its cell then reports that error.
    """
    with Compute("cpu", "float32", 1).apply_settings(), suppress(Exception, SystemExit):
        settings, outputs = _probe_model(model_class, spec, config)
        repeated_settings, repeated_outputs = _probe_model(model_class, spec, config)
        is_half = any("float16" in setting for setting in settings)
        return ModelBehavior(
            structure=hash_json(sorted(settings & repeated_settings)),
            outputs={
                name: float(f"{value:.7g}")
                for name, value in outputs.items()
                if math.isfinite(value) and value == repeated_outputs.get(name)
            },
            tolerance=_HALF_PRECISION_TOLERANCE if is_half else _FLOAT32_TOLERANCE,
        )
    return None


def _probe_model(
    model_class: type[WorldModel], spec: Spec, config: Any
) -> tuple[set[str], dict[str, float]]:
    """Return a new instance's discrete settings, and summaries of its outputs by name."""
    set_global_seeds(_SEED)
    model = model_class(spec, config)
    settings = set(_describe_hyperparameters(model))
    outputs: dict[str, float] = {}
    # A model may reject synthetic inputs or the CPU. Whatever it does compute still counts.
    with suppress(Exception):
        batch = _make_batch(model)
        with suppress(Exception), torch.no_grad():
            state = model.eval().encode(*batch.history())
            outputs |= _summarize("encode", state)
            outputs |= _summarize("predict", model.predict(state, batch.action()))
        terms = list(get_loss_terms(model.train().loss(batch)).items())[:_MAX_LOSS_TERMS]
        outputs |= {f"loss {name}": float(term.detach()) for name, term in terms}
    with suppress(Exception):
        weights = {k: v for k, v in model.state_dict().items() if isinstance(v, Tensor)}
        settings |= {f"{name} {list(w.shape)} {w.dtype}" for name, w in weights.items()}
        outputs |= _summarize("weights", list(weights.values()))
    with suppress(Exception):
        settings.update(_describe_optimizers(model))
    return settings, outputs


def _describe_hyperparameters(model: WorldModel) -> Iterator[str]:
    yield from (f"{name} {getattr(model, name)}" for name in _TRAINING_ATTRIBUTES)
    for prefix, module in model.named_modules():
        # Integers and strings are left out: a process id or a path would differ between workers.
        for name, attribute in vars(module).items():
            leaves = [] if name.startswith("_") else tree_leaves(attribute)
            for index, leaf in enumerate(leaves):
                if isinstance(leaf, float):
                    yield f"{prefix}.{name}[{index}] {leaf:.6g}"


def _describe_optimizers(model: WorldModel) -> Iterator[str]:
    if not model.overrides("make_optimizer"):
        return
    for index, optimizer in enumerate(tree_leaves(model.make_optimizer())):
        for group_index, group in enumerate(getattr(optimizer, "param_groups", ())):
            numbers = {k: v for k, v in group.items() if isinstance(v, float | tuple)}
            yield f"{type(optimizer).__name__} {index} {group_index} {sorted(numbers.items())}"


def _make_batch(model: WorldModel) -> Batch:
    rng = np.random.default_rng(_SEED)
    context = min(model.context, MAX_CONTEXT)
    shape = (_BATCH_SIZE, context + min(model.horizon, _MAX_HORIZON) - 1)  # of the transitions
    return Batch(
        obs=_sample_space(model.spec.observation_space, (shape[0], shape[1] + 1), rng),
        actions=_sample_space(model.spec.action_space, shape, rng),
        rewards=torch.from_numpy(rng.random(shape, np.float32)) if model.uses_reward else None,
        real=torch.ones(shape, dtype=torch.bool),
        context=context,
        progress=0.5,
    )


def _sample_space(space: Any, shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
    if isinstance(space, gym.spaces.Discrete):
        return torch.from_numpy(rng.integers(space.n, size=shape))
    shape = (*shape, *space.shape)
    if space.dtype.kind == "f":
        values = rng.uniform(-1, 1, shape).clip(space.low, space.high).astype(np.float32)
    else:
        values = rng.integers(space.low, space.high, shape, space.dtype, endpoint=True)
    return torch.from_numpy(values)


def _summarize(name: str, tensors: Any) -> dict[str, float]:
    """Return weighted sums of the positive and of the negative values.

    All terms of a sum have one sign, so its relative rounding error stays small. The weights make
    it depend on the order of the values.
    """
    sums = torch.zeros(2, dtype=torch.float64)
    for tensor in tree_leaves(tensors):
        values = tensor.detach().cpu().flatten().double()
        values = values * (1 + torch.arange(len(values)) % 7)
        sums += torch.stack([values.clamp(min=0).sum(), values.clamp(max=0).sum()])
    return {f"{name} positive": float(sums[0]), f"{name} negative": float(sums[1])}
