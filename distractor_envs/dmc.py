"""DeepMind Control from pixels, with distractors that never affect the physics."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from distractor_envs.base import Factors
from distractor_envs.checks import (
    DEFAULT_IMAGE_SIZE,
    validate_choice,
    validate_image_size,
    validate_integer,
    validate_vector,
)
from distractor_envs.dmc_simulator import Simulator
from distractor_envs.dmc_tasks import TASK_SPECS
from distractor_envs.dynamics import Dynamics, DynamicsEnv, State, get_row
from distractor_envs.regimes import REGIMES, RegimeOptions, get_regime, make_regime_overlay
from distractor_envs.rendering import get_renderer_name
from distractor_envs.rng import draw_bits
from distractor_envs.vector import DynamicsVectorEnv

TASKS = {task: spec.action_size for task, spec in TASK_SPECS.items()}
_MAX_CONTROL_STEPS = 1000  # dm_control's time limit
_SCENE_KEY_MASK = np.uint64(0x5555555555555555)
_REACHER_LINK_LENGTH = 0.12  # meters
_REACHER_WRIST_LIMIT = math.radians(160)


def get_env_id(task: str, regime: str) -> str:
    """Return the id of a key of `TASKS` under a key of `REGIMES`."""
    return f"DMC-{TASK_SPECS[task].id_name}-{regime.title()}-v0"


KWARGS_BY_ID = {
    get_env_id(task, regime): {"task": task, "regime": regime}
    for task in TASKS
    for regime in REGIMES
}


def make_spaces(task: str, image_size: int) -> tuple[gym.spaces.Box, gym.spaces.Box]:
    """Validate `task` and `image_size`, and return the observation space and the action space."""
    action_size = TASKS[validate_choice("task", task, TASKS)]
    size = validate_image_size(image_size)
    observation_space = gym.spaces.Box(0, 255, (size, size, 3), np.uint8)
    return observation_space, gym.spaces.Box(-1, 1, (action_size,), np.float32)


def compute_reacher_distance(controllable: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """Return the distance from reacher's fingertip to a goal.

    Args:
        controllable: Reacher's factors, [..., 5]. The two velocities are not read.
        goal: The goal's x and y, [..., 2].

    Returns:
        The distance in meters, [...].
    """
    shoulder = np.arctan2(controllable[..., 0], controllable[..., 1])
    hand = shoulder + controllable[..., 2]
    x = _REACHER_LINK_LENGTH * (np.cos(shoulder) + np.cos(hand)) - goal[..., 0]
    return np.hypot(x, _REACHER_LINK_LENGTH * (np.sin(shoulder) + np.sin(hand)) - goal[..., 1])


def solve_reacher_pose(goal: Any, wrist_sign: float) -> np.ndarray:
    """Solve reacher's inverse kinematics.

    Args:
        goal: The fingertip's x and y in meters, such as `info["goal"]`.
        wrist_sign: Two poses reach each goal. This selects the one whose wrist angle has its sign.

    Returns:
        The shoulder and wrist angles in radians, [2], for the reset option `start`.

    Raises:
        ValueError: If `goal` is not two finite numbers or is out of reach, or `wrist_sign` is NaN.
    """
    x, y = validate_vector("goal", goal, 2)
    radius, max_radius = math.hypot(x, y), 2 * _REACHER_LINK_LENGTH
    min_radius = max_radius * math.cos(_REACHER_WRIST_LIMIT / 2)
    if not min_radius <= radius <= max_radius:
        raise ValueError(
            f"goal is {radius:.4g} m from the shoulder; the fingertip reaches "
            f"{min_radius:.4g} to {max_radius:.4g} m"
        )
    if math.isnan(wrist_sign):
        raise ValueError("wrist_sign must be positive or negative, not NaN")
    half_wrist = math.copysign(math.acos(radius / max_radius), wrist_sign)
    return np.array([math.atan2(y, x) - half_wrist, 2 * half_wrist])


class DMC(Dynamics):
    """The dynamics of `DMCEnv`, which documents the arguments.

    A state holds its rendered frame, because GL drivers need not render a scene twice alike.
    """

    reset_options = ("start",)

    def __init__(
        self,
        task: str = "cheetah-run",
        regime: str = "occluded",
        action_repeat: int | None = None,
        render_quality: str = "fast",
        image_size: int = DEFAULT_IMAGE_SIZE,
        episode_steps: int | None = None,
        **regime_kwargs: Any,
    ):
        self.observation_space, self.action_space = make_spaces(task, image_size)
        self.noop_action = np.zeros(TASKS[task], np.float32)
        validate_choice("render_quality", render_quality, ("fast", "stock"))
        if action_repeat is None:
            action_repeat = TASK_SPECS[task].action_repeat
        self._action_repeat = validate_integer(
            "action_repeat", action_repeat, 1, _MAX_CONTROL_STEPS
        )
        self.episode_steps = (
            _MAX_CONTROL_STEPS // self._action_repeat if episode_steps is None else episode_steps
        )
        options, shape = RegimeOptions(**regime_kwargs), self.observation_space.shape
        self._overlay = overlay = make_regime_overlay(regime, shape, self.action_space, options)
        row = get_regime(regime, options)
        self.simulator = Simulator(task, render_quality, shape[0], row.black_background)
        self._black_background, self._opacity = row.black_background, min(options.strength, 1)
        self._scene_distractors = [
            distractor
            for make_distractors in row.scene_factories
            for distractor in make_distractors(self.simulator, self._action_repeat, options)
        ]
        self._distractors = [overlay, *self._scene_distractors]
        self.settings = (task, regime, self._action_repeat, shape[0])
        self.settings += (options.n_occluders, options.strength, options.dynamic)
        self.provenance = overlay.provenance
        periods = [np.broadcast_to(d.factor_period, len(d.factor_names)) for d in self._distractors]
        self.factor_periods = {"nuisance": np.concatenate(periods, dtype=np.float32)}
        self.factor_names = {
            "controllable": self.simulator.controllable_names,
            "nuisance": tuple(name for d in self._distractors for name in d.factor_names),
        }

    def create_states(self, keys: np.ndarray, options: dict[str, Any]) -> State:
        pose = None
        if "start" in options:
            pose = self.simulator.validate_joint_positions("start", options["start"])
        starts = [self.simulator.sample_start(key, pose) for key in keys[:, :1]]
        agents, goals = map(np.stack, zip(*starts, strict=True))
        # The overlay has the episode's key, so that `replay` can reproduce it without a simulator.
        # It draws from `key`, so the others are derived from a different value.
        scene_keys = draw_bits(keys[:, 1:] ^ _SCENE_KEY_MASK, len(self._scene_distractors))
        distractor_states = [
            [d.create_state(key) for d, key in zip(self._distractors, row[:, None], strict=True)]
            for row in np.hstack([keys[:, 1:], scene_keys])
        ]
        return self._build_states(agents, goals, distractor_states, np.zeros(len(keys)))

    def move_agent(self, agent: Any, action: Any) -> Any:
        return self.simulator.step_states(agent, action, self._action_repeat)

    def get_controllable(self, agent: Any) -> np.ndarray:
        return self.simulator.get_controllable(agent)

    def advance_state(self, state: State, action: Any) -> State:
        if action.ndim == 1:
            batch = {name: values[None] for name, values in state.items()}
            return get_row(self.advance_state(batch, action[None]), 0)
        agents, rewards = self.simulator.step_states_with_rewards(
            state["agent"], state["goal"], action, self._action_repeat
        )
        distractor_states = [
            [d.advance_state(s, env_action) for d, s in zip(self._distractors, row, strict=True)]
            for (row,), env_action in zip(state["distractors"], action, strict=True)
        ]
        return self._build_states(agents, state["goal"], distractor_states, rewards)

    def compute_outcome(self, state: State) -> tuple[Any, Any]:
        return state["reward"], np.zeros(state["reward"].shape, bool)

    def get_observation(self, state: State) -> np.ndarray:
        return state["frame"].copy()

    def get_factors(self, state: State) -> Factors:
        names = ("controllable", "nuisance", *(("goal",) if state["goal"].size else ()))
        return {name: state[name] for name in names}

    def render_frame(self, state: State) -> np.ndarray:
        return state["frame"].copy()

    def _build_states(
        self,
        agents: np.ndarray,
        goals: np.ndarray,
        distractor_states: list[Any],
        rewards: np.ndarray,
    ) -> State:
        nuisance = [
            np.concatenate([d.get_factors(s) for d, s in zip(self._distractors, row, strict=True)])
            for row in distractor_states
        ]
        return {
            "agent": agents,
            "goal": goals,
            # [N, 1], so that a row is still an array, whatever types the states have.
            "distractors": np.fromiter(distractor_states, object)[:, None],
            "reward": rewards,
            "frame": self._render_frames(agents, goals, distractor_states),
            "controllable": self.get_controllable(agents),
            "nuisance": np.array(nuisance, np.float32),
        }

    def _render_frames(
        self, agents: np.ndarray, goals: np.ndarray, distractor_states: list[Any]
    ) -> np.ndarray:
        edits = [
            list(zip(self._scene_distractors, row[1:], strict=True)) for row in distractor_states
        ]
        frames = self.simulator.render_frames(agents, goals, edits, not self._black_background)
        for frame, row in zip(frames, distractor_states, strict=True):
            frame[:] = self._overlay.draw_frame(row[0], frame)
        if self._black_background and self._opacity < 1:
            plain = self.simulator.render_frames(agents, goals, edits, True).astype(np.float32)
            frames[:] = np.rint(plain + self._opacity * (frames - plain))
        return frames


class DMCEnv(DynamicsEnv):
    """A DeepMind Control task observed through pixels, under a distractor regime.

    The observation is uint8 [image_size, image_size, 3]. Actions are in [-1, 1]. The reward is
    dm_control's, summed over `action_repeat` control steps. An episode never terminates, and is
    truncated after `episode_steps`.

    `controllable` is the joint positions and velocities, with each unlimited angle as its sine and
    cosine. `nuisance` depends on the regime. Reacher also reports `info["goal"]`. The reset option
    `start` sets the joint positions, in radians or meters, with zero velocity.

    Keyword Args:
        task (str): A key of `TASKS`.
        regime (str): A key of `REGIMES`.
        action_repeat (int | None): Control steps for each action. Default 2 for walker and finger,
            and 4 for the others.
        render_quality (str): `"fast"` (default) has no shadows or reflections, and coarser meshes.
            `"stock"` gives dm_control's own pixels.
        image_size (int): The height and width of a frame, from 32 to 512. Default 64.
        episode_steps (int | None): The time limit. Default `1000 // action_repeat`.
        strength (float): From 0, which is the clean regime, to 10. Default 1.
        dynamic (bool): Whether the camera and the colors change within an episode. Default true.
        n_occluders (int): The number of occluders at `strength` 1, from 0 to 1024. Default 16.
        video_dir (str | os.PathLike | None): The directory of clips. By default they are generated.
        video_split (str): `"train"` (default) or `"test"`.
    """

    dynamics_class = DMC
    _dynamics: DMC

    @property
    def physics(self) -> Any:
        """dm_control's `Physics` at the current state.

        Edits to `physics.model` apply to later steps. Edits to `physics.data` are overwritten.
        """
        simulator = self._dynamics.simulator
        if self._step_count >= 0:
            simulator.load_state(self._state["agent"], self._state["goal"])
            simulator.physics.forward()
        return simulator.physics

    @property
    def renderer_name(self) -> str:
        """The name of the GL driver, on which the exact pixel values depend."""
        return get_renderer_name()


class DMCVectorEnv(DynamicsVectorEnv):
    """A batch of `DMCEnv` that shares one model, stepped by `mujoco.batch`."""

    dynamics_class = DMC
