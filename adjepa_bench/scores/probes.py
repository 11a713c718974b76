"""The paper's scores: `separation`, and held-out ridge R² with folds split by episode."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from adjepa_bench.centering import compute_action_separation
from adjepa_bench.results.score_specs import Missing, Scores
from adjepa_bench.scores.context import ScoringContext, register_scores
from adjepa_bench.scores.standardizer import Standardizer

FOLD_COUNT = 5
PENALTIES = (1e-6, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0, 1e3)  # per training row

_CONSTANT = Missing("the probed factors are constant in this task")
_CONSTANT_IN_TRAINING = Missing("the probed factors are constant in the training task")
_OTHER_FACTORS = Missing("the training task has another number of the probed factors")


class ProbeData(NamedTuple):
    features: Tensor  # [N, D]
    targets: dict[str, Tensor]  # [N, C] by score
    episode: np.ndarray  # [N]


def compute_ridge_r2(
    features: Tensor,
    targets: dict[str, Tensor],
    episode: np.ndarray,
    shifted: ProbeData | None = None,
) -> Scores:
    """Return the R² from `features` [N, D] to each of `targets` [N, C], both standardized.

    Each fold is read with the penalty that did best on the other folds. One decomposition a fold
    serves every penalty and target. With `shifted`, the same probes are scored on its folds
    instead. Those are still held out, since two tasks can share their episodes' seeds.
    """
    device = features.device if features.is_cuda else torch.device("cpu")  # MPS has no float64.
    feature_units = Standardizer(features.to(device))
    target_units = {name: Standardizer(values.to(device)) for name, values in targets.items()}

    def standardize(data: ProbeData) -> tuple[Tensor, Tensor, Tensor]:
        ys = [units(data.targets[name].to(device).double()) for name, units in target_units.items()]
        fold = torch.from_numpy(np.unique(data.episode, return_inverse=True)[1] % FOLD_COUNT)
        return feature_units(data.features.to(device).double()), torch.cat(ys, 1), fold.to(device)

    x, y, fold = standardize(ProbeData(features, targets, episode))
    folds = [(x[fold == f], y[fold == f]) for f in fold.unique()]
    moments = [(xf.T @ xf, xf.T @ yf) for xf, yf in folds]
    all_xx, all_xy = (torch.stack(part).sum(0) for part in zip(*moments, strict=True))
    if shifted:
        shifted_x, shifted_y, shifted_fold = standardize(shifted)
        shifted_fold %= len(folds)

    errors = y.new_empty(1 + bool(shifted), len(folds), len(PENALTIES), y.shape[1])
    for f, ((xf, yf), (xx, xy)) in enumerate(zip(folds, moments, strict=True)):
        row_count = len(x) - len(xf)
        x_mean, y_mean = (
            -xf.sum(0) / row_count,
            -yf.sum(0) / row_count,
        )  # All rows together average 0.
        values, vectors = torch.linalg.eigh(all_xx - xx - row_count * x_mean.outer(x_mean))
        aligned = vectors.T @ (all_xy - xy - row_count * x_mean.outer(y_mean))
        held_out = [(xf, yf)]
        if shifted:
            held_out.append((shifted_x[shifted_fold == f], shifted_y[shifted_fold == f]))
        for index, (held_x, held_y) in enumerate(held_out):
            held_x, held_y = (held_x - x_mean) @ vectors, held_y - y_mean
            held_xx, held_xy = held_x.T @ held_x, held_x.T @ held_y
            for p, penalty in enumerate(PENALTIES):
                weights = aligned / (values + penalty * row_count)[:, None]
                errors[index, f, p] = held_y.square().sum(0) + (
                    weights * (held_xx @ weights - 2 * held_xy)
                ).sum(0)

    scores: Scores = {}
    sizes = [len(units.varying_columns) for units in target_units.values()]
    for index, (name, part) in enumerate(zip(targets, errors.split(sizes, dim=3), strict=True)):
        error, scored_error = part[0].sum(2), part[-1].sum(2)
        chosen = (error.sum(0) - error).argmin(1, keepdim=True)
        total = (
            _sum_squared_deviations(shifted_y.split(sizes, 1)[index])
            if shifted
            else y.shape[0] * sizes[index]
        )
        if total:
            scores[name] = 1 - float(scored_error.gather(1, chosen).sum()) / total
        else:
            scores[name] = _CONSTANT_IN_TRAINING if shifted and not sizes[index] else _CONSTANT
    return scores


def _sum_squared_deviations(values: Tensor) -> float:
    """Return the total of `values` [N, C] about their means, without the constant columns."""
    units = Standardizer(values)
    return float(len(values) * units.std[units.varying_columns].square().sum())


def _compute_residuals(target: Tensor, action_vectors: Tensor) -> Tensor:
    """Return the varying columns of `target` [N, C] after regressing out the action [N, A]."""
    design = torch.nn.functional.pad(action_vectors.double(), (0, 1), value=1.0)
    residuals = target - design @ (torch.linalg.pinv(design, rtol=1e-10) @ target.double())
    return residuals[:, Standardizer(residuals, target.abs().amax(0)).varying_columns]


def _list_probes(context: ScoringContext) -> list[ProbeData]:
    rows, predictions = context.test_rows, context.predictions
    targets = {
        "recover": rows.get("delta_controllable", 1),
        "reject": rows.get("delta_nuisance", 1),
        "reject_state": rows.get("nuisance"),
    }
    action_vectors = context.evaluator.model.spec.action_vectors(rows.get("actions"))
    excess = {"excess": _compute_residuals(targets["recover"], action_vectors)}
    centered_targets = {f"{name}_centered": values for name, values in targets.items()}
    states = {"recover_latent": rows.get("controllable"), "reject_latent": targets["reject_state"]}
    return [
        ProbeData(predictions["channel"], targets | excess, rows.episode),
        ProbeData(predictions["centered"], centered_targets, rows.episode),
        ProbeData(context.features, states, rows.episode),
    ]


@register_scores
def score_probes(context: ScoringContext) -> Scores:
    scores: Scores = {}
    if not context.training_context:
        for probe in _list_probes(context):
            scores |= compute_ridge_r2(*probe)
        return scores
    pairs = zip(_list_probes(context.training_context), _list_probes(context), strict=True)
    for (features, targets, episode), shifted in pairs:
        shared = {k: v for k, v in targets.items() if v.shape[1] == shifted.targets[k].shape[1]}
        scores |= dict.fromkeys(targets, _OTHER_FACTORS)
        scores |= compute_ridge_r2(features, shared, episode, shifted)
    return scores


@register_scores
def score_separation(context: ScoringContext) -> Scores:
    predictions = context.reducer.get_isometric_part(context.predictions["candidates"])
    totals = (len(part) * compute_action_separation(part) for part in predictions.split(1024))
    return {"separation": float(sum(totals)) / len(predictions)}
