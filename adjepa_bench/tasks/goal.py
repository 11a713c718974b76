"""A task's goal-reaching problem."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Goal:
    """A goal-reaching problem, and the settings of the planner that every model gets for it."""

    distance: Callable[[np.ndarray, np.ndarray], np.ndarray]  # of (controllable, goal)
    # From an episode's first `info`, the reset options that start that episode at its goal.
    get_solved_options: Callable[[dict[str, Any]], dict[str, Any]]
    tolerance: float
    steps: int
    horizon: int = 3
    plans: int = 48
    other_tolerances: tuple[float, ...] = ()
    # If set, success means being within tolerance on each of the last `hold_steps` steps.
    # Otherwise it means being within tolerance on any step.
    hold_steps: int | None = None
    pose_size: int | None = None  # the leading `controllable` entries that are not velocities

    @property
    def tolerances(self) -> tuple[float, ...]:
        return (self.tolerance, *self.other_tolerances)
