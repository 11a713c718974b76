"""The 13x13 FourRooms gridworld under a field of distractor cells."""

from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np

from distractor_envs import rng
from distractor_envs.base import Factors
from distractor_envs.checks import validate_choice, validate_integer
from distractor_envs.dynamics import Dynamics, DynamicsEnv, State
from distractor_envs.vector import DynamicsVectorEnv

KWARGS_BY_ID: dict[str, dict[str, Any]] = {
    **{f"FourRooms-Distract-n{n}-v0": {"n_distractors": n} for n in (0, 10, 30, 60)},
    "FourRooms-Correlated-n30-v0": {"n_distractors": 30, "motion": "correlated"},
    "FourRooms-Noise-n30-v0": {"n_distractors": 30, "motion": "noise"},
    # The same environment as Distract-n30. Only the benchmark's training data differs.
    "FourRooms-Confounded-n30-v0": {"n_distractors": 30},
}

LAYOUT = """
#############
#.....#.....#
#.....#.....#
#...........#
#.....#.....#
#.....#.....#
##.####.....#
#.....###.###
#.....#.....#
#.....#.....#
#...........#
#.....#.....#
#############
"""
SIZE = 13
CELL_COUNT = SIZE * SIZE
UP, DOWN, LEFT, RIGHT, NOOP = range(5)
MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1), (0, 0)])

# A cell is an index into the flattened grid.
_CELLS = np.arange(CELL_COUNT)
_WALLS = np.array([symbol == "#" for symbol in "".join(LAYOUT.split())], np.uint8)
_FREE_CELLS = np.flatnonzero(_WALLS == 0)
_POSITIONS = np.stack(np.divmod(_CELLS, SIZE), axis=-1).astype(np.float32)
_ONE_HOT = np.eye(CELL_COUNT, dtype=np.uint8)
_CELL_OFFSETS = MOVES @ (SIZE, 1)
_NEIGHBORS = (_CELLS[:, None] + _CELL_OFFSETS) % CELL_COUNT
_NEXT_CELLS = np.where(_WALLS[_NEIGHBORS], _CELLS[:, None], _NEIGHBORS)  # [cell, action]
# [move, cell]: the cell whose value arrives at `cell` when the field rolls by `move`.
_ROLL_SOURCES = np.stack([np.roll(_CELLS.reshape(SIZE, SIZE), m, (0, 1)).ravel() for m in MOVES])
# For each move, the edge of grids [N, 13, 13] that a roll wraps onto, and the opposite edge.
_WRAPPED_EDGES = {
    UP: (np.s_[:, -1], np.s_[:, 0]),
    DOWN: (np.s_[:, 0], np.s_[:, -1]),
    LEFT: (np.s_[:, :, -1], np.s_[:, :, 0]),
    RIGHT: (np.s_[:, :, 0], np.s_[:, :, -1]),
}
# [agent cell, channel, cell]: observations whose goal and distractor channels are empty.
_OBSERVATION_TEMPLATES = np.stack(
    np.broadcast_arrays(_WALLS, _ONE_HOT, np.uint8(0), np.uint8(0)), axis=1
)

_FLOOR_COLOR = (245, 245, 240)
_COLORS_BY_CHANNEL = {0: (70, 70, 80), 3: (90, 150, 230), 2: (60, 170, 90), 1: (240, 130, 30)}
_PIXELS_PER_CELL = 16


@cache
def _compute_path_lengths() -> np.ndarray:
    """Return the number of steps on the shortest path, [free cell, cell]."""
    lengths = np.where(_ONE_HOT, 0, CELL_COUNT)
    while ((relaxed := np.minimum(lengths, lengths[_NEXT_CELLS].min(axis=1) + 1)) < lengths).any():
        lengths = relaxed
    return lengths[_FREE_CELLS]


def compute_goal_distance(position: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """Return the path length from the free cell nearest `position` [..., 2] to `goal` [..., 2]."""
    free = _POSITIONS[_FREE_CELLS]
    nearest = (position.reshape(-1, 2) @ (2 * free.T) - (free**2).sum(axis=1)).argmax(axis=1)
    goal_cell = (goal @ (SIZE, 1)).astype(int)
    return _compute_path_lengths()[nearest.reshape(position.shape[:-1]), goal_cell]


def _get_free_index(name: str, position: Any) -> int:
    """Validate a (row, column) and return its index in `_FREE_CELLS`."""
    if np.shape(position) != (2,):
        raise ValueError(f"{name} must be (row, column), not {position!r}")
    row, column = (validate_integer(f"each coordinate of {name}", x, 0, SIZE - 1) for x in position)
    if _WALLS[row * SIZE + column]:
        raise ValueError(f"{name} {(row, column)} is a wall")
    return int(np.searchsorted(_FREE_CELLS, row * SIZE + column))


def _sample_free_index(uniform: np.ndarray, excluded_index: Any) -> np.ndarray:
    index = (uniform * (len(_FREE_CELLS) - 1)).astype(np.intp)
    return index + (index >= excluded_index)


def _roll_field(field: np.ndarray, move: Any) -> np.ndarray:
    """Roll `field` [169] or [N, 169] by one move, or each of its rows by its own move [N]."""
    if field.ndim == 1:
        return field.take(_ROLL_SOURCES[move])
    if isinstance(move, np.ndarray):
        rolled = field.copy()
        for direction in _WRAPPED_EDGES:
            rows = np.flatnonzero(move == direction)
            rolled[rows] = _roll_field(field.take(rows, axis=0), direction)
        return rolled
    # One contiguous copy is right everywhere but on one edge, and ten times faster than a gather.
    flat, offset = field.ravel(), _CELL_OFFSETS[move]
    rolled = np.concatenate([flat[-offset:], flat[:-offset]]).reshape(-1, SIZE, SIZE)
    target_edge, source_edge = _WRAPPED_EDGES[move]
    rolled[target_edge] = field.reshape(rolled.shape)[source_edge]
    return rolled.reshape(field.shape)


class FourRooms(Dynamics):
    """The dynamics of `FourRoomsEnv`, which documents the arguments."""

    noop_action = NOOP
    reset_options = ("start", "goal")
    factor_names = {
        "controllable": ("row", "column"),
        "nuisance": tuple(f"cell_{cell // SIZE}_{cell % SIZE}" for cell in range(CELL_COUNT)),
    }

    def __init__(
        self,
        n_distractors: int = 30,
        motion: str = "roll",
        terminate_on_goal: bool = True,
        goal: tuple[int, int] | None = None,
        episode_steps: int = 100,
    ):
        self.n_distractors = validate_integer("n_distractors", n_distractors, 0, CELL_COUNT)
        self.motion = validate_choice("motion", motion, ("roll", "correlated", "noise"))
        self.terminate_on_goal = validate_choice(
            "terminate_on_goal", terminate_on_goal, (True, False)
        )
        self.goal = None if goal is None else _get_free_index("goal", goal)
        self.episode_steps = episode_steps
        self.settings = ("FourRooms", self.n_distractors, motion)
        self.observation_space = gym.spaces.Box(0, 1, (4, SIZE, SIZE), np.uint8)
        self.action_space = gym.spaces.Discrete(len(MOVES))

    def create_states(self, keys: np.ndarray, options: dict[str, Any]) -> State:
        goal_uniform, start_uniform = rng.draw_uniform(keys[:, :1], 2).T
        start: Any = _get_free_index("start", options["start"]) if "start" in options else None
        goal: Any = _get_free_index("goal", options["goal"]) if "goal" in options else self.goal
        if goal is None:
            goal = (goal_uniform * len(_FREE_CELLS)).astype(np.intp)
            if start is not None:  # Keep the seed's goal, so that only the agent moves.
                goal = np.where(goal == start, _sample_free_index(start_uniform, start), goal)
        if start is None:
            start = _sample_free_index(start_uniform, goal)
        return {
            "agent": np.full(len(keys), _FREE_CELLS[start]),
            "goal": np.full(len(keys), _FREE_CELLS[goal]),
            "field": self._sample_field(keys[:, 1:]),
            "key": keys[:, 1:].copy(),
        }

    def move_agent(self, agent: Any, action: Any) -> Any:
        return _NEXT_CELLS[agent, action]

    def get_controllable(self, agent: Any) -> np.ndarray:
        return _POSITIONS.take(agent, axis=0)

    def advance_state(self, state: State, action: Any) -> State:
        agent, field, key = self.move_agent(state["agent"], action), state["field"], state["key"]
        if self.motion == "roll":
            field = _roll_field(field, RIGHT)
        elif self.motion == "correlated":
            field = _roll_field(field, np.where(agent == state["agent"], NOOP, action))
        else:
            key = rng.derive_next_key(key)
            field = self._sample_field(key)
        return {"agent": agent, "goal": state["goal"], "field": field, "key": key}

    def compute_outcome(self, state: State) -> tuple[Any, Any]:
        at_goal = state["agent"] == state["goal"]
        return at_goal, at_goal if self.terminate_on_goal else np.zeros(at_goal.shape, bool)

    def get_observation(self, state: State) -> np.ndarray:
        channels = _OBSERVATION_TEMPLATES.take(state["agent"], axis=0)
        channels[..., 2, :] = _ONE_HOT.take(state["goal"], axis=0)
        channels[..., 3, :] = state["field"].view(np.uint8)
        return channels.reshape(*channels.shape[:-1], SIZE, SIZE)

    def get_factors(self, state: State) -> Factors:
        return {
            "controllable": _POSITIONS.take(state["agent"], axis=0),
            "nuisance": state["field"],
            "goal": _POSITIONS.take(state["goal"], axis=0),
        }

    def render_frame(self, state: State) -> np.ndarray:
        channels = self.get_observation(state).astype(bool)
        frame = np.full((SIZE, SIZE, 3), _FLOOR_COLOR, np.uint8)
        for channel, color in _COLORS_BY_CHANNEL.items():
            frame[channels[channel]] = color
        return frame.repeat(_PIXELS_PER_CELL, axis=0).repeat(_PIXELS_PER_CELL, axis=1)

    def _sample_field(self, key: np.ndarray) -> np.ndarray:
        """Return bool [..., 169], true at the `n_distractors` cells that draw the lowest bits."""
        if not self.n_distractors:
            return np.zeros((*key.shape[:-1], CELL_COUNT), bool)
        bits, rank = rng.draw_bits(key, CELL_COUNT), self.n_distractors - 1
        return bits <= np.partition(bits, rank, axis=-1)[..., rank, None]


class FourRoomsEnv(DynamicsEnv):
    """Reach a goal cell while distractor cells move over the whole grid.

    The observation is uint8 [4, 13, 13]: walls, agent, goal and distractors. Actions 0 to 4 are up,
    down, left, right and no-op. The reward is 1 on the goal and 0 elsewhere. An episode terminates
    on the goal if `terminate_on_goal`, and is truncated after `episode_steps`.

    `controllable` is the agent's (row, column), and `nuisance` is the 169-cell distractor field.
    The reset options `start` and `goal` each take a free (row, column).

    Keyword Args:
        n_distractors (int): The number of distractor cells, from 0 to 169.
        motion (str): On each step the field rolls by one column (`"roll"`), rolls by the agent's
            displacement (`"correlated"`), or is resampled (`"noise"`).
        terminate_on_goal (bool): Whether reaching the goal ends the episode. Default true.
        goal (tuple[int, int] | None): The goal of every episode. By default each samples its own.
        episode_steps (int): The time limit. Default 100.
    """

    dynamics_class = FourRooms


class FourRoomsVectorEnv(DynamicsVectorEnv):
    """A batch of `FourRoomsEnv`."""

    dynamics_class = FourRooms
