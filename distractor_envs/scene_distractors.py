"""Distractors that change a MuJoCo scene before it is rendered, and never its physics.

The camera and the colors follow the Distracting Control Suite (arXiv 2101.02722).
"""

import math
from typing import Any

import numpy as np

from distractor_envs import rng
from distractor_envs.dmc_simulator import Simulator
from distractor_envs.overlays import Distractor

_DECOY_COLOR = (0.35, 0.7, 0.35)
_DECOY_DEPTH_INCREMENT = 0.1  # Coplanar decoys would flicker where they overlap.


class SceneDistractor(Distractor):
    """A distractor that edits what is rendered. It overrides either method, or both."""

    def edit_data(self, state: Any, data: Any) -> None:
        """Edit derived fields of the `MjData` from which the scene is about to be built."""

    def edit_scene(self, state: Any, scene: Any) -> None:
        """Edit the `MjvScene` that is about to be rendered."""


def _make_rotation(azimuth: float, polar: float, roll: float) -> np.ndarray:
    """Return the matrix [3, 3] of rotations about z, x and z. Its last column is the view axis."""
    (sin_a, sin_p, sin_r), (cos_a, cos_p, cos_r) = (
        map(function, (azimuth, polar, roll)) for function in (math.sin, math.cos)
    )
    turned = np.array(
        [
            [cos_a, -sin_a * cos_p, sin_a * sin_p],
            [sin_a, cos_a * cos_p, -cos_a * sin_p],
            [0, sin_p, cos_p],
        ]
    )
    return turned @ np.array([[cos_r, -sin_r, 0], [sin_r, cos_r, 0], [0, 0, 1]])


def _clip(value: float, low: float, high: float) -> float:
    return low if value < low else high if value > high else value


class CameraPose(SceneDistractor):
    """Moves the camera around the point that it looks at, and rolls it.

    The factors are the offsets from the stock pose: three angles in radians, and the distance as a
    fraction of the stock distance.

    Args:
        simulator: The simulator whose camera is moved.
        scale: From 0 to 1. The angles are within `scale * pi / 2` of the stock pose, and the
            distance is from `1 - 0.5 * scale` to `1 + 1.5 * scale` times the stock distance.
        step_count: The updates of the pose for each action. With 0, it is fixed for an episode.
    """

    factor_names = ("camera_azimuth", "camera_polar", "camera_roll", "camera_distance")

    def __init__(self, simulator: Simulator, scale: float, step_count: int):
        self._step_count, model = step_count, simulator.physics.model.ptr
        self._stock_rotation = model.cam_mat0[0].reshape(3, 3).copy()
        # It looks at a point as far away as the center of mass is in the model's reference pose.
        self._stock_distance = float(np.linalg.norm(model.cam_poscom0[0]))
        polar, max_angle = math.acos(self._stock_rotation[2, 2]), scale * math.pi / 2
        polar_range = max(polar - max_angle, 0), min(polar + max_angle, math.pi / 2)
        if polar == 0:  # Seen from above, an azimuth would be a second roll. Tilt sideways instead.
            polar = math.pi / 2
            polar_range = polar - max_angle, polar + max_angle
        self._frame = self._stock_rotation @ _make_rotation(0, polar, 0).T
        self._stock_pose = np.array([0, polar, 0, 1])
        angle_range, distance_range = (-max_angle, max_angle), (1 - 0.5 * scale, 1 + 1.5 * scale)
        self._ranges = angle_range, polar_range, angle_range, distance_range
        # Along x, y and z in stock distances, then of the roll in radians, for each update.
        self._noise_scale = scale * np.array([0.1 / 4, 0.1 / 4, 0.1 / 4, math.pi / 300])
        self._max_speed, self._max_roll_speed = scale * 0.4 / 4, scale * math.pi / 50

    def create_state(self, key: np.ndarray) -> Any:
        uniform, (low, high) = rng.draw_uniform(key, 6), np.transpose(self._ranges)
        direction = rng.draw_normal(key := rng.derive_next_key(key), 3)
        velocity = direction * (uniform[4] * self._max_speed / np.linalg.norm(direction))
        roll_velocity = float(2 * uniform[5] - 1) * self._max_roll_speed
        pose = low + uniform[:4] * (high - low)
        return pose.tolist(), [*velocity.tolist(), roll_velocity], key

    def advance_state(self, state: Any, action: Any) -> Any:
        pose, velocity, key = state
        key = rng.derive_next_key(key)
        noise = rng.draw_normal(key, 4 * self._step_count).reshape(-1, 4) * self._noise_scale
        for step_noise in noise.tolist():
            pose, velocity = self._advance_pose(pose, velocity, step_noise)
        return pose, velocity, key

    def get_factors(self, state: Any) -> np.ndarray:
        return state[0] - self._stock_pose

    def edit_data(self, state: Any, data: Any) -> None:
        *angles, distance = state[0]
        rotation = self._frame @ _make_rotation(*angles)
        # Relative to the stock position, so that a tracking camera still follows the agent.
        offset = distance * rotation[:, 2] - self._stock_rotation[:, 2]
        data.cam_xpos[0] += self._stock_distance * offset
        data.cam_xmat[0] = rotation.ravel()

    def _advance_pose(
        self, pose: list[float], velocity: list[float], noise: list[float]
    ) -> tuple[list[float], list[float]]:
        # Python floats: NumPy's overhead on vectors of three would triple the cost.
        azimuth, polar, roll, distance = pose
        dx, dy, dz, roll_velocity = map(float.__add__, velocity, noise, strict=True)
        factor = self._max_speed / max(math.hypot(dx, dy, dz), self._max_speed)
        dx, dy, dz = dx * factor, dy * factor, dz * factor
        roll_velocity = _clip(roll_velocity, -self._max_roll_speed, self._max_roll_speed)
        radius = distance * math.sin(polar)
        x, y = radius * math.sin(azimuth) + dx, dy - radius * math.cos(azimuth)
        z = distance * math.cos(polar) + dz
        azimuth, polar = math.atan2(x, -y), math.atan2(math.hypot(x, y), z)
        values = azimuth, polar, roll + roll_velocity, math.hypot(x, y, z)
        pose = [_clip(value, *bounds) for value, bounds in zip(values, self._ranges, strict=True)]
        return pose, [dx, dy, dz, roll_velocity]


class MaterialColors(SceneDistractor):
    """Recolors the material of every geom. The factors are their RGB values.

    Args:
        simulator: The simulator whose materials are recolored.
        scale: From 0 to 1. Each channel is within `scale` of its stock value, and within [0, 1].
        step_count: The updates of the colors for each action. With 0, they are fixed for an
            episode.
    """

    def __init__(self, simulator: Simulator, scale: float, step_count: int):
        model = simulator.physics.model.ptr
        material_ids = sorted(set(model.geom_matid.tolist()) - {-1})
        self._rows = {material_id: row for row, material_id in enumerate(material_ids)}
        stock = model.mat_rgba[material_ids, :3].astype(float).ravel()
        self._low, self._high = (stock - scale).clip(0, 1), (stock + scale).clip(0, 1)
        self._noise_scale, self._step_count = 0.03 * scale, step_count
        self.factor_names = tuple(
            f"color_{model.material(material_id).name}_{channel}"
            for material_id in material_ids
            for channel in "rgb"
        )

    def create_state(self, key: np.ndarray) -> Any:
        return self._low + rng.draw_uniform(key, len(self._low)) * (self._high - self._low), key

    def advance_state(self, state: Any, action: Any) -> Any:
        colors, key = state[0], rng.derive_next_key(state[1])
        noise = self._noise_scale * rng.draw_normal(key, self._step_count * len(colors))
        for step_noise in noise.reshape(-1, len(colors)):
            colors = np.minimum(np.maximum(colors + step_noise, self._low), self._high)
        return colors, key

    def get_factors(self, state: Any) -> np.ndarray:
        return state[0]

    def edit_scene(self, state: Any, scene: Any) -> None:
        colors = state[0].reshape(-1, 3)
        for geom in scene.geoms[: scene.ngeom]:
            if (row := self._rows.get(geom.matid)) is not None:
                geom.rgba[:3] = colors[row]


class Decoy(SceneDistractor):
    """A green copy of the agent behind it, driven by its own uniform random actions.

    The factors are the copy's own `controllable`. It is simulated apart from the agent, so the two
    never collide.

    Args:
        simulator: The agent's simulator.
        index: Numbers the decoys of one scene from 0. They alternate between the right and the
            left, and stand further out in pairs.
        opacity: From 0 to 1.
        step_count: The control steps for each action.
    """

    def __init__(self, simulator: Simulator, index: int, opacity: float, step_count: int):
        self._simulator, self._step_count = simulator, step_count
        self._rgba = np.array([*_DECOY_COLOR, opacity], np.float32)
        depth = 1 + _DECOY_DEPTH_INCREMENT * index
        multipliers = (-1) ** index * (1 + index // 2), depth, depth
        self._offset = np.multiply(simulator.spec.decoy_offset, multipliers)
        self.factor_names = tuple(f"decoy_{index}_{name}" for name in simulator.controllable_names)

    def create_state(self, key: np.ndarray) -> Any:
        return self._simulator.sample_start(key, None)[0], key

    def advance_state(self, state: Any, action: Any) -> Any:
        key = rng.derive_next_key(state[1])
        own_action = 2 * rng.draw_uniform(key, len(action)) - 1
        return self._simulator.step_states(state[0], own_action, self._step_count), key

    def get_factors(self, state: Any) -> np.ndarray:
        return self._simulator.get_controllable(state[0])

    def edit_scene(self, state: Any, scene: Any) -> None:
        self._simulator.add_body_copy(scene, state[0], self._offset, self._rgba)
