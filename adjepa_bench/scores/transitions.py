"""Time steps of a split, and their division into batches that reveal no future."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adjepa_bench.data.dataset import Episodes

# Rows of one episode that share a batch are more than this many steps apart. It covers the longest
# context plus the longest horizon, so no window in a batch overlaps another row's future.
MIN_STEP_GAP = 32


@dataclass(frozen=True)
class TransitionIndex:
    """N time steps of a split."""

    episodes: Episodes
    episode: np.ndarray  # int64 [N], ascending
    time: np.ndarray  # int64 [N]

    @classmethod
    def of(cls, episodes: Episodes, ahead: int = 1) -> TransitionIndex:
        """Return every time step that is followed by at least `ahead` steps."""
        return cls(episodes, *episodes.get_rows(ahead))

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, selection: Any) -> TransitionIndex:
        return TransitionIndex(self.episodes, self.episode[selection], self.time[selection])

    def get(self, name: str, ahead: int = 0) -> Tensor:
        """Return the recorded array `name` at each row, or `ahead` steps after it: [N, ...]."""
        return torch.from_numpy(self.episodes[name][self.episode, self.time + ahead])

    def iterate_batches(self, max_size: int) -> Iterator[np.ndarray]:
        """Yield row indices. Each row is in one batch, and far from the others of its episode."""
        block = self.time // MIN_STEP_GAP
        block_ids = self.episode * (block.max() + 1) + block
        order = block_ids.argsort(kind="stable")
        rank_in_block = np.arange(len(order)) - np.searchsorted(block_ids[order], block_ids[order])
        # A group takes at most one row from a block, and none from the adjacent blocks.
        groups = 2 * rank_in_block + block[order] % 2
        for group in np.unique(groups):
            members = order[groups == group]
            yield from np.array_split(members, -(-len(members) // max_size))
