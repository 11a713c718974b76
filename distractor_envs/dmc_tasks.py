"""The table of DeepMind Control tasks, with dm_control's rewards in batched form."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

DataFields = dict[str, np.ndarray]


@dataclass(frozen=True)
class TaskSpec:
    """What the simulator needs to know about a dm_control task.

    Attributes:
        id_name: The task's part of an environment id.
        action_size: The number of actuators.
        reward_fields: The `MjData` fields that `compute_reward` reads.
        compute_reward: Maps the `MjModel`, those fields [..., *shape] and the goals [..., G] to
            rewards [...] that equal dm_control's bit for bit.
        decoy_offset: The position of a decoy relative to the agent, in meters.
        action_repeat: The default number of control steps for each action.
        goal_geom: The geom that dm_control moves on reset. Its x and y are `info["goal"]`.
        background_geom: The geom that fills the background, if the camera cannot see the skybox.
        hidden_joint: A joint whose position no frame shows, because the camera tracks it.
        symmetric_joint: A joint whose body looks the same after half a turn.
        highlighted_geoms: Geoms that look like others, and that the fast renderer draws in white.
    """

    id_name: str
    action_size: int
    reward_fields: tuple[str, ...]
    compute_reward: Callable[[Any, DataFields, np.ndarray], np.ndarray]
    decoy_offset: tuple[float, float, float]
    action_repeat: int = 4
    goal_geom: str | None = None
    background_geom: str | None = None
    hidden_joint: str | None = None
    symmetric_joint: str | None = None
    highlighted_geoms: tuple[str, ...] = ()


def _compute_gaussian(distance: np.ndarray) -> np.ndarray:
    """Return dm_control's default `tolerance` at a `distance` in units of its margin."""
    # dm_control passes a scalar, which NumPy squares with pow(). An array would be squared by
    # multiplication, which differs in the last bit.
    return np.exp(-0.5 * np.float_power(distance * np.sqrt(-2 * np.log(0.1)), 2))


def _compute_cartpole_reward(model: Any, fields: DataFields, goals: np.ndarray) -> np.ndarray:
    from dm_control.utils.rewards import tolerance

    upright = (fields["xmat"][..., 2, 8] + 1) / 2
    centered = (1 + _compute_gaussian(np.abs(fields["qpos"][..., 0]) / 2)) / 2
    control = tolerance(fields["ctrl"][..., 0], margin=1, value_at_margin=0, sigmoid="quadratic")
    velocity = tolerance(fields["qvel"][..., 1], margin=5)
    return upright * ((4 + control) / 5) * ((1 + velocity) / 2) * centered


def _compute_reacher_reward(model: Any, fields: DataFields, goals: np.ndarray) -> np.ndarray:
    finger, target = model.geom("finger"), model.geom("target")
    offset = goals - fields["geom_xpos"][..., finger.id, :2]
    return (np.sqrt(np.vecdot(offset, offset)) <= target.size[0] + finger.size[0]).astype(float)


def _compute_cheetah_reward(model: Any, fields: DataFields, goals: np.ndarray) -> np.ndarray:
    from dm_control.utils.rewards import tolerance

    speed = fields["sensordata"][..., model.sensor("torso_subtreelinvel").adr[0]]
    return tolerance(speed, (10, np.inf), margin=10, value_at_margin=0, sigmoid="linear")


def _compute_walker_reward(model: Any, fields: DataFields, goals: np.ndarray) -> np.ndarray:
    torso = model.body("torso").id
    standing = _compute_gaussian((1.2 - fields["xpos"][..., torso, 2]).clip(min=0) / 0.6)
    upright = (1 + fields["xmat"][..., torso, 8]) / 2
    speed = fields["sensordata"][..., model.sensor("torso_subtreelinvel").adr[0]]
    moving = (1 - (1 - speed)).clip(0, 1)  # Rounds as dm_control's linear `tolerance` does.
    return (3 * standing + upright) / 4 * (5 * moving + 1) / 6


def _compute_finger_reward(model: Any, fields: DataFields, goals: np.ndarray) -> np.ndarray:
    return (fields["qvel"][..., model.joint("hinge").dofadr[0]] <= -15).astype(float)


def _compute_cup_reward(model: Any, fields: DataFields, goals: np.ndarray) -> np.ndarray:
    target, ball = model.site("target"), model.body("ball")
    offset = fields["site_xpos"][..., target.id, ::2] - fields["xpos"][..., ball.id, ::2]
    return (np.abs(offset) < target.size[::2] - model.geom("ball").size[0]).all(-1).astype(float)


# Keys are dm_control's `domain-task`.
TASK_SPECS = {
    "cartpole-swingup": TaskSpec(
        "CartpoleSwingup",
        1,
        ("xmat", "qpos", "qvel", "ctrl"),
        _compute_cartpole_reward,
        (0.6, 0.8, 0.3),
    ),
    "reacher-easy": TaskSpec(
        "ReacherEasy",
        2,
        ("geom_xpos",),
        _compute_reacher_reward,
        (0.06, 0.06, -0.005),
        goal_geom="target",
        background_geom="ground",
    ),
    "cheetah-run": TaskSpec(
        "CheetahRun",
        6,
        ("sensordata",),
        _compute_cheetah_reward,
        (0.4, 0.6, 0),
        hidden_joint="rootx",
    ),
    "walker-walk": TaskSpec(
        "WalkerWalk",
        6,
        ("xpos", "xmat", "sensordata"),
        _compute_walker_reward,
        (0.25, 0.55, 0),
        action_repeat=2,
        hidden_joint="rootx",
        highlighted_geoms=("left_thigh", "left_leg", "left_foot"),
    ),
    "finger-spin": TaskSpec(
        "FingerSpin",
        2,
        ("qvel",),
        _compute_finger_reward,
        (0.06, 0.2, 0),
        action_repeat=2,
        symmetric_joint="hinge",
    ),
    "ball_in_cup-catch": TaskSpec(
        "CupCatch", 2, ("site_xpos", "xpos"), _compute_cup_reward, (0.12, 0.15, -0.05)
    ),
}
