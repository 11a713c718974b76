"""Standard units, so that no score depends on the scale of a feature or a factor."""

from torch import Tensor

# A column whose standard deviation is below this fraction of its magnitude is float32 rounding.
_ROUNDING_TOLERANCE = 1e-6


def is_varying(std: Tensor, magnitude: Tensor) -> Tensor:
    return std > _ROUNDING_TOLERANCE * magnitude


class Standardizer:
    """Fitted on `values` [N, D]. It drops the constant columns."""

    def __init__(self, values: Tensor, magnitude: Tensor | None = None):
        """`magnitude` [D] is the size of the numbers that `values` are differences of."""
        largest = values.abs().amax(0)
        magnitude = largest if magnitude is None else largest.maximum(magnitude)
        precise = (
            values.double() if values.is_cuda else values.cpu().double()
        )  # MPS has no float64.
        mean = precise.mean(0)
        self.mean, self.std = mean, (precise - mean).square_().mean(0).sqrt()
        self.varying_columns = is_varying(self.std, magnitude.to(mean.device)).nonzero()[:, 0]
        self._scale = self.std[self.varying_columns]
        self.varying_columns = self.varying_columns.to(values.device)

    def __call__(self, values: Tensor) -> Tensor:
        """[..., D] -> [..., varying columns]"""
        return self.scale_differences(values - self.mean.to(values))

    def scale_differences(self, differences: Tensor) -> Tensor:
        if len(self.varying_columns) < len(self.std):
            differences = differences.index_select(-1, self.varying_columns)
        return differences / self._scale.to(differences)

    def invert(self, standardized: Tensor) -> Tensor:
        """[..., varying columns] -> [..., D], with the constant columns restored."""
        values = self.mean.to(standardized).repeat(*standardized.shape[:-1], 1)
        return values.index_add_(-1, self.varying_columns, standardized * self._scale.to(values))
