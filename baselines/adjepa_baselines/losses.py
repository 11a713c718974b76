"""Loss terms. All compute in float32, whatever precision the networks run in."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

MIN_NORM = 1e-12


def gather_columns(values: Tensor, columns: Tensor) -> Tensor:
    """Select `columns` (int64 [B, J]) from each row of `values` [B, K, D] -> [B, J, D]."""
    selected = values.flatten(0, 1).index_select(0, _flatten_columns(values, columns))
    return selected.unflatten(0, columns.shape)


def _flatten_columns(values: Tensor, columns: Tensor) -> Tensor:
    """Convert `columns` [B, J] to indices into `values.flatten(0, 1)`."""
    row_count, column_count = values.shape[:2]
    starts = torch.arange(0, row_count * column_count, column_count, device=values.device)
    return (starts[:, None] + columns).flatten()


class _ComparePredictions(torch.autograd.Function):
    """Its backward pass allocates one [B, K, D] tensor, where autograd's allocates about ten."""

    @staticmethod
    def forward(
        ctx: Any, passive: Tensor, offsets: Tensor, unit_target: Tensor, executed: Tensor
    ) -> tuple[Tensor, Tensor]:
        predictions = passive[:, None] + offsets
        norms = torch.linalg.vector_norm(predictions, dim=-1).clamp_(min=MIN_NORM)
        cosines = torch.linalg.vecdot(predictions, unit_target[:, None]) / norms
        indices = _flatten_columns(offsets, executed[:, None])
        ctx.save_for_backward(predictions, unit_target, norms, cosines, indices)
        return cosines, offsets.flatten(0, 1).index_select(0, indices)

    @staticmethod
    def backward(
        ctx: Any, cosine_grad: Tensor, executed_grad: Tensor
    ) -> tuple[Tensor, Tensor, None, None]:
        predictions, unit_target, norms, cosines, indices = ctx.saved_tensors
        scale = cosine_grad / norms
        grad = predictions * (-scale * cosines / norms)[..., None]
        grad.addcmul_(scale[..., None], unit_target[:, None])
        passive_grad = grad.sum(1)
        grad.view(-1, grad.shape[-1]).index_add_(0, indices, executed_grad)
        return passive_grad, grad, None, None


def compare_predictions(
    passive: Tensor, offsets: Tensor, target: Tensor, executed: Tensor
) -> tuple[Tensor, Tensor]:
    """Compare the K predictions `passive + offsets` of each row with its target.

    Args:
        passive: [B, D].
        offsets: [B, K, D].
        target: [B, D]. It gets no gradient.
        executed: The executed action's column in `offsets`, int64 [B].

    Returns:
        The cosine similarities [B, K], and the executed action's offset [B, D].
    """
    with torch.autocast(offsets.device.type, enabled=False):
        unit_target = F.normalize(target.detach().float(), dim=-1)
        return _ComparePredictions.apply(passive.float(), offsets.float(), unit_target, executed)


def compute_prediction_loss(cosines: Tensor, executed: Tensor) -> Tensor:
    """Return the mean of 2 - 2 cos over the `executed` columns [N] of `cosines` [N, K]."""
    return 2 + 2 * F.nll_loss(cosines, executed)


def compute_action_loss(cosines: Tensor, executed: Tensor, temperature: float) -> Tensor:
    """Return InfoNCE: the executed action's prediction must be the closest to the target."""
    return F.cross_entropy(cosines / temperature, executed)


def compute_offset_loss(offsets: Tensor) -> Tensor:
    """Return the mean squared norm of `offsets` [N, D]."""
    offsets = offsets.float()
    return (offsets * offsets).sum() / len(offsets)


def compute_anti_collapse_loss(z: Tensor) -> Tensor:
    """Return VICReg on `z` [N, D]: zero mean, a hinge on each deviation, and zero covariance."""
    row_count, latent_dim = z.shape
    mean = z.float().mean(0)
    centered = z.float() - mean
    with torch.autocast(z.device.type, enabled=False):
        covariance = centered.T @ centered / (row_count - 1)
    variance = covariance.diagonal()
    hinge = F.relu(1 - (variance + 1e-4).sqrt()).mean()
    off_diagonal = covariance.square().sum() - variance.square().sum()
    return mean.square().mean() + hinge + off_diagonal / latent_dim


def scale_gradient(values: Tensor, fraction: float) -> Tensor:
    """Return `values`, through which only `fraction` of the gradient passes."""
    return values.detach().lerp(values, fraction)
