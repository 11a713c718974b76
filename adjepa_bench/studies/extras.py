"""Measures that only the studies need, computed from a finished cell's weights and curve."""

import csv
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from adjepa_bench.centering import propose_actions, subtract_mean
from adjepa_bench.results.schema import CURVE_FILE
from adjepa_bench.results.score_specs import Scores
from adjepa_bench.runner.cell import Cell
from adjepa_bench.runner.pretrained import load_model
from adjepa_bench.scores.evaluator import ModelEvaluator
from adjepa_bench.scores.probes import compute_ridge_r2
from adjepa_bench.scores.transitions import TransitionIndex
from adjepa_bench.tasks.inspection import inspect_environment

STOCHASTIC_SIZE = 30  # The features of a recurrent baseline end with its stochastic state.
_PROPOSAL_SIZES = {f"recover_k{size}": size for size in (2, 4, 8, 16, 32)}
_STOCHASTIC_PROBE = "recover_stochastic"


def measure_extras(cell: Cell, directory: Path, requested_scores: set[str]) -> dict[str, float]:
    """Compute `loss_picks_collapsed`, and each kind of probe that `requested_scores` names.

    Args:
        cell: A cell whose model was trained by the shared loop.
        directory: The directory with the cell's weights and curve.
        requested_scores: Score names. Those that are not extras are ignored.
    """
    curve = csv.DictReader((directory / CURVE_FILE).read_text("utf-8").splitlines())
    lowest_loss_row = min(curve, key=lambda row: float(row["validation_loss"]))
    is_collapsed = float(lowest_loss_row["separation"]) <= cell.task.separation_threshold
    extras = {"loss_picks_collapsed": float(is_collapsed)}
    if requested_scores & {*_PROPOSAL_SIZES, _STOCHASTIC_PROBE}:
        with cell.compute.apply_settings():
            extras |= _probe_channels(cell, directory, requested_scores)
    return extras


def _probe_channels(cell: Cell, directory: Path, requested_scores: set[str]) -> dict[str, float]:
    """Return `recover` for the other forms of the channel that the paper reads."""
    model = load_model(cell.model.name, directory, cell.task, budget=cell.budget, seed=cell.seed)
    device = cell.compute.get_torch_device()
    evaluator = ModelEvaluator(model.to(device), device)
    rows = TransitionIndex.of(cell.make_dataset(inspect_environment(cell.task)).get_split("test"))
    executed = rows.get("actions")

    proposals = {}  # [N, K, A] by score name, with the executed action first (Appendix B)
    if requested_scores & _PROPOSAL_SIZES.keys():
        torch.manual_seed(cell.seed)
        low, high = map(torch.tensor, (model.spec.action_space.low, model.spec.action_space.high))
        for name, size in _PROPOSAL_SIZES.items():
            proposal = propose_actions(executed, executed, low, high, max(size, 3))
            # At K = 2 the paper's split leaves one perturbed action, where training replays one.
            proposals[name] = proposal[:, [0, 2]] if size == 2 else proposal

    def compute_channels(indices: np.ndarray) -> dict[str, Tensor]:
        state, channels = evaluator.encode_rows(rows[indices]), {}
        for name, proposal in proposals.items():
            offsets = [evaluator.get_channel(state, a) for a in proposal[indices].unbind(1)]
            channels[name] = subtract_mean(torch.stack(offsets, dim=1))[:, 0]
        if _STOCHASTIC_PROBE in requested_scores:
            channel = evaluator.get_channel(state, executed[indices])
            channels[_STOCHASTIC_PROBE] = channel[:, -STOCHASTIC_SIZE:]
        return channels

    scores: Scores = {}
    for name, channel in evaluator.map_batches(compute_channels, rows).items():
        scores |= compute_ridge_r2(channel, {name: rows.get("delta_controllable", 1)}, rows.episode)
    return {name: value for name, value in scores.items() if isinstance(value, float)}
