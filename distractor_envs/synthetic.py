"""A generator whose observation is a fixed mixture of known factors (the paper's Appendix A)."""

from typing import Any

import gymnasium as gym
import numpy as np

from distractor_envs import rng
from distractor_envs.base import Factors
from distractor_envs.checks import (
    validate_choice,
    validate_integer,
    validate_non_negative,
    validate_vector,
)
from distractor_envs.dynamics import Dynamics, DynamicsEnv, State
from distractor_envs.vector import DynamicsVectorEnv

KWARGS_BY_ID: dict[str, dict[str, Any]] = {
    **{
        f"Synthetic-{mixing.title()}-dw{dim}-v0": {"mixing": mixing, "nuisance_dim": dim}
        for mixing in ("linear", "nonlinear")
        for dim in (2, 4, 8, 16, 32)
    },
    "Synthetic-Correlated-dw16-v0": {"nuisance_dim": 16, "correlated": True},
    "Synthetic-Continuous-dw16-v0": {"nuisance_dim": 16, "continuous": True},
}

OBSERVATION_DIM = 64
STEP_SIZE = 0.3
DIRECTIONS = np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)], float)
_OFFSET_STD = 0.15
_FRAME_SIZE = 128
_FRAME_EXTENT = 1.5


def compute_goal_distance(position: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """Return the Euclidean distance from `position` [..., 2] to `goal` [..., 2]."""
    return np.sqrt(((position - goal) ** 2).sum(axis=-1))


def _validate_point(name: str, value: Any) -> np.ndarray:
    point = validate_vector(name, value, 2)
    if np.abs(point).max() > 1:
        raise ValueError(f"{name} must be 2 numbers from -1 to 1, not {value!r}")
    return point


class Synthetic(Dynamics):
    """The dynamics of `SyntheticEnv`, which documents the arguments."""

    reset_options = ("start", "goal")

    def __init__(
        self,
        mixing: str = "linear",
        nuisance_dim: int = 16,
        correlated: bool = False,
        continuous: bool = False,
        nuisance_noise: float = 0.0,
        nuisance_speed: float = 1.0,
        structure_seed: int = 0,
        goal: tuple[float, float] | None = (0.6, 0.6),
        episode_steps: int = 50,
    ):
        self.linear = validate_choice("mixing", mixing, ("linear", "nonlinear")) == "linear"
        self.dim = dim = validate_integer("nuisance_dim", nuisance_dim, 2, OBSERVATION_DIM - 2)
        if dim % 2:
            raise ValueError(f"nuisance_dim must be even, as w rotates in pairs, not {dim}")
        self.correlated = validate_choice("correlated", correlated, (True, False))
        self.continuous = validate_choice("continuous", continuous, (True, False))
        self.noise = validate_non_negative("nuisance_noise", nuisance_noise)
        self.goal = None if goal is None else _validate_point("goal", goal)
        self.episode_steps = episode_steps
        seed = validate_integer("structure_seed", structure_seed, 0)
        speed = validate_non_negative("nuisance_speed", nuisance_speed)
        self.settings = ("Synthetic", mixing, dim, correlated, continuous, self.noise, speed, seed)

        # RandomState's stream is frozen, so an id keeps its structure in every NumPy release.
        structure_rng = np.random.RandomState(seed)
        self.rotation = np.zeros((dim, dim))
        for pair, angle in enumerate(speed * structure_rng.uniform(0.2, 0.5, dim // 2)):
            block, cos, sin = slice(2 * pair, 2 * pair + 2), np.cos(angle), np.sin(angle)
            self.rotation[block, block] = [[cos, sin], [-sin, cos]]
        first_layer = structure_rng.normal(size=(2 + dim, OBSERVATION_DIM))
        second_layer = structure_rng.normal(size=(OBSERVATION_DIM, OBSERVATION_DIM))
        if self.linear:
            basis, triangular = np.linalg.qr(first_layer.T)
            # LAPACK implementations differ in the signs of the columns.
            self.layers = [(basis * np.sign(triangular.diagonal())).T]
        else:
            self.layers = [layer / np.sqrt(len(layer)) for layer in (first_layer, second_layer)]
        self.nuisance_offsets = structure_rng.normal(
            0, _OFFSET_STD, (2 if continuous else len(DIRECTIONS), dim)
        )

        bound = np.inf if self.linear else 1.0
        self.observation_space = gym.spaces.Box(-bound, bound, (OBSERVATION_DIM,), np.float32)
        if continuous:
            self.action_space = gym.spaces.Box(-1, 1, (2,), np.float32)
            self.noop_action = np.zeros(2, np.float32)
        else:
            self.action_space, self.noop_action = gym.spaces.Discrete(len(DIRECTIONS)), 0
        self.factor_names = {
            "controllable": ("c_0", "c_1"),
            "nuisance": tuple(f"w_{i}" for i in range(dim)),
        }

    def create_states(self, keys: np.ndarray, options: dict[str, Any]) -> State:
        points = 2 * rng.draw_uniform(keys[:, :1], 4) - 1
        start, goal = points[:, :2], points[:, 2:]
        if "start" in options:
            start[:] = _validate_point("start", options["start"])
        if "goal" in options:
            goal[:] = _validate_point("goal", options["goal"])
        elif self.goal is not None:
            goal[:] = self.goal
        nuisance = 2 * rng.draw_uniform(keys[:, 1:], self.dim) - 1
        return {"agent": start, "goal": goal, "nuisance": nuisance, "key": keys[:, 1:].copy()}

    def move_agent(self, agent: Any, action: Any) -> Any:
        direction = action.astype(float) if self.continuous else DIRECTIONS[action]
        return (agent + STEP_SIZE * direction).clip(-1.0, 1.0)

    def get_controllable(self, agent: Any) -> np.ndarray:
        return agent

    def advance_state(self, state: State, action: Any) -> State:
        nuisance, key = state["nuisance"] @ self.rotation, state["key"]
        if self.correlated:
            nuisance += (
                action @ self.nuisance_offsets if self.continuous else self.nuisance_offsets[action]
            )
        if self.noise:
            key = rng.derive_next_key(key)
            nuisance += self.noise * rng.draw_normal(key, self.dim)
        agent = self.move_agent(state["agent"], action)
        return {"agent": agent, "goal": state["goal"], "nuisance": nuisance, "key": key}

    def compute_outcome(self, state: State) -> tuple[Any, Any]:
        distance = compute_goal_distance(state["agent"], state["goal"])
        return -distance, np.zeros(distance.shape, bool)

    def get_observation(self, state: State) -> np.ndarray:
        mixed = np.concatenate([state["agent"], state["nuisance"]], axis=-1)
        for layer in self.layers:
            mixed = mixed @ layer if self.linear else np.tanh(mixed @ layer)
        return mixed.astype(np.float32)

    def get_factors(self, state: State) -> Factors:
        return {
            "controllable": state["agent"],
            "nuisance": state["nuisance"],
            "goal": state["goal"],
        }

    def render_frame(self, state: State) -> np.ndarray:
        """Plot the factors on one plane: pairs of w in blue, the goal in green, c in orange."""
        axis = np.linspace(-_FRAME_EXTENT, _FRAME_EXTENT, _FRAME_SIZE)
        plane = np.stack(np.meshgrid(axis, -axis), axis=-1)
        frame = np.full((_FRAME_SIZE, _FRAME_SIZE, 3), 225, np.uint8)
        frame[np.abs(plane).max(axis=-1) <= 1] = 245
        circles = [(pair, 0.06, (90, 150, 230)) for pair in state["nuisance"].reshape(-1, 2)]
        circles += [(state["goal"], 0.12, (60, 170, 90)), (state["agent"], 0.09, (240, 130, 30))]
        for center, radius, color in circles:
            frame[compute_goal_distance(plane, center) <= radius] = color
        return frame


class SyntheticEnv(DynamicsEnv):
    """Move a point c in [-1, 1]^2 while a nuisance vector w rotates.

    The observation is a fixed mixture of c and w, float32 [64]. Actions 0 to 4 are no-op, +x, -x,
    +y and -y, each by 0.3. The reward is minus the distance from c to a goal that is not observed.
    An episode never terminates, and is truncated after `episode_steps`.

    `controllable` is c and `nuisance` is w. The reset options `start` and `goal` each take a point.

    Keyword Args:
        mixing (str): `"linear"` (orthonormal) or `"nonlinear"` (two tanh layers).
        nuisance_dim (int): The length of w: even, from 2 to 62.
        correlated (bool): Whether each action also adds an offset to w.
        continuous (bool): Whether actions are directions in [-1, 1]^2.
        nuisance_noise (float): The standard deviation of Gaussian noise added to w on each step.
        nuisance_speed (float): Scales the angles by which w rotates. Default 1.
        structure_seed (int): Determines the mixing, the rotation and the offsets. Default 0.
        goal (tuple[float, float] | None): Default (0.6, 0.6). None samples one for each episode.
        episode_steps (int): The time limit. Default 50.
    """

    dynamics_class = Synthetic


class SyntheticVectorEnv(DynamicsVectorEnv):
    """A batch of `SyntheticEnv`."""

    dynamics_class = Synthetic
