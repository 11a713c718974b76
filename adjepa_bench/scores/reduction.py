"""A linear map from wide features to about a thousand, fitted in one streaming pass."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from adjepa_bench.scores.standardizer import is_varying

MAX_UNREDUCED_COUNT = 1024
_SELECTED_COUNT = 512
_BUCKET_COUNT = 509  # a prime, so that a token's width does not align with the buckets


class FeatureReducer:
    """The identity, for features that are narrow enough."""

    is_identity = True

    def __call__(self, features: Tensor) -> Tensor:
        """[..., D] -> [..., d]"""
        return features

    def get_isometric_part(self, reduced: Tensor) -> Tensor:
        """Return the columns of `reduced` whose distances are those of the original features."""
        return reduced


class WideFeatureReducer(FeatureReducer):
    """The columns that correlate most with each factor, and a count sketch of all columns.

    The sketch keeps distances and any low-rank signal. The selection keeps a few informative
    columns among many that are not, which a sketch would dilute.
    """

    is_identity = False

    def __init__(self, batches: Iterable[tuple[Tensor, Tensor]]):
        """`batches` yields features [B, D] and the standardized state [B, C]."""
        correlations = _compute_squared_correlations(batches)
        # Each column's best rank for any factor, so that every factor gets columns.
        ranks = correlations.argsort(dim=0, descending=True, stable=True).argsort(dim=0).amin(1)
        self._columns = ranks.argsort(stable=True)[:_SELECTED_COUNT].sort().values
        generator = torch.Generator().manual_seed(0)
        signs = torch.randint(2, (len(ranks),), generator=generator) * 2.0 - 1
        self._signs = signs.to(ranks.device)

    def __call__(self, features: Tensor) -> Tensor:
        signed = features * self._signs
        remainder = signed.shape[-1] % _BUCKET_COUNT
        sketch = signed[..., remainder:].unflatten(-1, (-1, _BUCKET_COUNT)).sum(-2)
        sketch += F.pad(signed[..., :remainder], (_BUCKET_COUNT - remainder, 0))
        return torch.cat([features.index_select(-1, self._columns), sketch], dim=-1)

    def get_isometric_part(self, reduced: Tensor) -> Tensor:
        return reduced[..., _SELECTED_COUNT:]


def _compute_squared_correlations(batches: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """Return [D, C + 1]. The last column is 0, so that the result is not empty for C = 0."""
    row_count, sums, origin = 0, torch.zeros(()), None
    for features, state in batches:
        # Sums about a real row, since float32 sums about 0 would cancel for an offset column.
        origin = features[0] if origin is None else origin
        shifted = features - origin
        products = shifted.T @ F.pad(state, (0, 1), value=1.0)
        sums = sums + torch.cat([products, shifted.square_().sum(0)[:, None]], dim=1)
        row_count += len(features)
    moments = sums / row_count
    covariance, mean, mean_square = moments[:, :-2], moments[:, -2], moments[:, -1]
    variance = (mean_square - mean.square()).clamp(min=0)
    usable = is_varying(variance.sqrt(), torch.as_tensor(origin).abs())[:, None]
    return F.pad(torch.where(usable, covariance.square() / variance[:, None], 0), (0, 1))
