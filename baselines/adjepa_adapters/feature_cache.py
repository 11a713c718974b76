"""A bounded cache of a frozen backbone's features, keyed by the contents of each frame."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_MAX_FRAMES_PER_CALL = 64  # bounds the backbone's activations


class FeatureCache:
    """Keeps the most recently used features in host memory, up to `max_bytes`.

    The entries are not part of a model's state: a copy or a pickle starts empty, and `__slots__`
    keeps them out of the comparison by which the training loop decides whether it can resume.
    """

    __slots__ = ("_entries", "_max_bytes")

    def __init__(self, max_bytes: int):
        self._max_bytes = max_bytes
        self._entries: OrderedDict[bytes, Tensor] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return FeatureCache, (self._max_bytes,)

    def clear(self) -> None:
        self._entries.clear()

    def get_features(self, frames: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """Return `compute(frames)`, calling it only on distinct frames that are not cached.

        Args:
            frames: uint8 [N, H, W, C].
            compute: A deterministic function of each frame, [n, H, W, C] -> [n, ...].
        """
        keys = [hashlib.sha256(frame).digest() for frame in frames.cpu().contiguous().numpy()]
        missing = {key: index for index, key in enumerate(keys) if key not in self._entries}
        missing_keys = list(missing)
        for start in range(0, len(missing_keys), _MAX_FRAMES_PER_CALL):
            chunk = missing_keys[start : start + _MAX_FRAMES_PER_CALL]
            computed = compute(frames[[missing[key] for key in chunk]]).cpu()
            # A view would keep its whole chunk in memory after the other rows are evicted.
            self._entries.update(zip(chunk, map(torch.clone, computed), strict=True))
        for key in keys:
            self._entries.move_to_end(key)
        features = torch.stack([self._entries[key] for key in keys])
        for _ in range(len(self._entries) - self._max_bytes // features[0].nbytes):
            self._entries.popitem(last=False)
        return features.to(frames.device)
