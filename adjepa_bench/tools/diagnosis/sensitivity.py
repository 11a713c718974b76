"""Which parts of an observation the features respond to. It needs no gradient.

Each part in turn is replaced by its median over the test observations, in every frame of a window.
"""

import math

import matplotlib
import numpy as np
import torch
from torch import Tensor

from adjepa_bench.results.score_specs import Missing
from adjepa_bench.scores.context import ScoringContext
from adjepa_bench.scores.oracle import OracleEvaluator
from adjepa_bench.scores.transitions import TransitionIndex
from adjepa_bench.tools.diagnosis.accuracy import sample_rows
from adjepa_bench.tools.diagnosis.figures import Figure, Section, Series, make_chart, make_panel

_PATCHES_PER_SIDE = 12  # of a frame
_MAX_PART_COUNT = 1024  # of any other observation
_EXAMPLE_COUNT = 3
_AVERAGED_ROW_COUNT = 16  # for vectors
_REFERENCE_ROW_COUNT = 128
_MAX_PLANE_COUNT = 8
_NAMES = ("features", "decoded state")


def plot_sensitivity(context: ScoringContext) -> Section | Missing:
    if isinstance(context.evaluator, OracleEvaluator):
        return Missing("the oracle reads the true state, and no observation")
    spec = context.evaluator.model.spec
    shape = spec.observation_space.shape
    parts = _label_parts(shape, spec.pixels)
    is_vector = sum(size > 1 for size in shape) <= 1
    rows = sample_rows(context.test_rows, _AVERAGED_ROW_COUNT if is_vector else _EXAMPLE_COUNT)
    responses = measure_responses(context, rows, parts)
    if not np.isfinite(responses).all():
        return Missing("the features are not finite for a partly replaced observation")
    if not responses.any():
        return Missing("the features respond to no part of the observation")

    part_name = "patch" if spec.pixels else "entry" if parts.max() + 1 == parts.size else "block"
    description = (
        f"Each {part_name} in turn is replaced by its median over test observations, in each frame "
        "that the model encodes. The response is the RMS change of the features or of the decoded "
        "state, in standard deviations."
    )
    if is_vector:
        first_entries = np.unique(parts, return_index=True)[1]
        charts = [
            make_chart(name, [Series(first_entries, values)], "entry", "response", y_values=[0])
            for name, values in zip(_NAMES, responses.mean(0), strict=True)
        ]
        return Section(
            f"{description} It is the mean over {len(rows)} states.", [Figure(charts=charts)]
        )

    description += " Brighter is larger, and whatever already equals the median stays black."
    if not spec.pixels and len(shape) > 2:
        description += f" Up to {_MAX_PLANE_COUNT} planes of the observation are side by side."
    figures = []
    for index, observation in enumerate(rows.get("observations").numpy()):
        image = observation if spec.pixels else _colorize(observation, "gray", observation.min())
        panels = [make_panel("observation", [image])]
        for name, values in zip(_NAMES, responses[index], strict=True):
            heat_map = _colorize(values[parts[..., 0] if spec.pixels else parts], "inferno", 0)
            panels.append(make_panel(f"{name}, max {values.max():.2g}", [heat_map]))
        figures.append(
            Figure(f"Test episode {rows.episode[index]}, step {rows.time[index]}", panels)
        )
    return Section(description, figures)


def _label_parts(shape: tuple[int, ...], is_image: bool) -> np.ndarray:
    """Return the index of the part that each entry belongs to, in an array of `shape`."""
    if is_image:
        rows, columns = (np.arange(size) * _PATCHES_PER_SIDE // size for size in shape[:2])
        return np.broadcast_to((rows[:, None] * _PATCHES_PER_SIDE + columns)[..., None], shape)
    size = math.prod(shape)
    return (np.arange(size) // -(-size // _MAX_PART_COUNT)).reshape(shape)


def measure_responses(
    context: ScoringContext, rows: TransitionIndex, parts: np.ndarray
) -> np.ndarray:
    """Return the response of the features and of the decoded state to each part: [N, 2, parts]."""
    evaluator, reducer = context.evaluator, context.reducer
    reference_rows = sample_rows(context.test_rows, _REFERENCE_ROW_COUNT)
    median = torch.from_numpy(
        np.quantile(reference_rows.get("observations").numpy(), 0.5, axis=0, method="lower")
    )
    reference_features = reducer.get_isometric_part(context.encode(reference_rows))
    feature_std = reference_features.std(0, correction=0).norm()
    labels = torch.tensor(parts)

    def read_window(obs: Tensor, actions: Tensor) -> list[Tensor]:
        state = evaluator.encode(obs, actions.expand(len(obs), *actions.shape))
        features = reducer(evaluator.get_features(state))
        decoded = context.decoder.decode_standardized(features)
        return [
            reducer.get_isometric_part(features) / (feature_std if feature_std > 0 else 1),
            decoded / math.sqrt(max(decoded.shape[1], 1)),
        ]

    responses = torch.zeros(len(rows), len(_NAMES), int(parts.max()) + 1)
    windows = rows.episodes.get_window(rows.episode, rows.time, evaluator.model.context)
    for index, (obs, actions) in enumerate(zip(*windows, strict=True)):
        obs, actions = obs.cpu(), actions.cpu()
        originals = read_window(obs[None], actions)
        changed_parts = labels[(obs != median).any(0)].unique()
        for batch in changed_parts.split(evaluator.get_batch_size()) if len(changed_parts) else ():
            is_replaced = labels == batch.view(-1, *[1] * obs.ndim)
            outputs = read_window(torch.where(is_replaced, median, obs), actions)
            for column, (output, original) in enumerate(zip(outputs, originals, strict=True)):
                responses[index, column, batch] = (output - original).norm(dim=1).cpu()
    return responses.numpy()


def _colorize(values: np.ndarray, colormap: str, low: float) -> np.ndarray:
    """Return uint8 RGB of `values` [H, W], or of its planes side by side if it has more axes."""
    values = values.astype(float) - float(low)
    values = values / (values.max() or 1)
    if values.ndim == 3 and values.shape[2] < values.shape[0]:
        values = np.moveaxis(values, 2, 0)
    planes = values.reshape(-1, *values.shape[-2:])[:_MAX_PLANE_COUNT]
    colors = matplotlib.colormaps[colormap](planes, bytes=True)[..., :3]
    separated = np.pad(colors, ((0, 0), (0, 0), (0, 1), (0, 0)), constant_values=128)
    return np.concatenate(separated, axis=1)[:, :-1]
