"""Physics and rendering of a dm_control task, as functions of batches of state vectors."""

import copy
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from distractor_envs.checks import validate_vector
from distractor_envs.dmc_tasks import TASK_SPECS
from distractor_envs.rendering import BACKGROUND_GEOM_GROUP, Camera, import_suite

# MuJoCo's joint limits are soft, so a recorded pose can exceed them. In radians or meters.
_JOINT_LIMIT_TOLERANCE = 0.5
_MAX_JOINT_POSITION = 1e6
_HIGHLIGHT_RGBA = (0.8, 0.8, 0.8, 1)

SceneEdits = Sequence[tuple[Any, Any]]  # each `SceneDistractor` of one frame, with its state


@cache
def _load_template(task: str) -> Any:
    """Return dm_control's environment, to be copied: compiling a model costs more than a copy."""
    template = import_suite().load(*task.split("-"))
    template.reset()  # It edits finger's model, which a state restored before any reset relies on.
    return template


class Simulator:
    """Steps and renders any number of episodes of one task with one model.

    A state is MuJoCo's `mjSTATE_INTEGRATION` vector [S]. It includes the solver's warm start,
    without which replays drift. A goal is the x and y of the task's `goal_geom`, or else empty.

    Args:
        task: A key of `TASK_SPECS`.
        render_quality: `"fast"` or `"stock"`.
        image_size: The height and width of a frame.
        black_background: Whether any frame is rendered without its background.
    """

    def __init__(self, task: str, render_quality: str, image_size: int, black_background: bool):
        self._init_args = task, render_quality, image_size, black_background
        template = _load_template(task)
        physics = template.physics.copy()
        import mujoco.batch  # After `import_suite`, which selects the GL backend.

        self._mujoco, self.spec = mujoco, TASK_SPECS[task]
        self._task = copy.deepcopy(template.task)
        self._substep_count = round(template.control_timestep() / physics.timestep())
        self._state_signature = int(mujoco.mjtState.mjSTATE_INTEGRATION)
        self._configure_visuals(physics.model.ptr)
        self._set_physics(physics)
        self.controllable_names = self._index_controllable()

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickling calls the constructor, and thus `import_suite`, before it loads `physics`.
        return type(self), self._init_args, {"physics": self.physics}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self._set_physics(attributes["physics"])

    def validate_joint_positions(self, name: str, value: Any) -> np.ndarray:
        """Return `value` as float64 [nq]. Raise `ValueError` if it is not a pose of the model."""
        positions = validate_vector(name, value, self._model.nq)
        for index, position in enumerate(positions):
            joint = self._model.joint(index)
            low, high = joint.range if joint.limited[0] else np.array([-1, 1]) * _MAX_JOINT_POSITION
            if not low - _JOINT_LIMIT_TOLERANCE <= position <= high + _JOINT_LIMIT_TOLERANCE:
                raise ValueError(
                    f"{name}[{index}] is {position:g}, outside the range [{low:.3g}, {high:.3g}] "
                    f"of joint {joint.name!r}. Positions are in radians or meters"
                )
        return positions

    def sample_start(
        self, key: np.ndarray, joint_positions: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return dm_control's start state and goal for a uint64 `key` [1].

        `joint_positions` replaces the sampled pose, with zero velocity, and keeps the goal.
        """
        self._task.random.seed(key.view(np.uint32))
        with self.physics.reset_context():
            self._task.initialize_episode(self.physics)
            if joint_positions is not None:
                self._data.qpos[:], self._data.qvel[:] = joint_positions, 0
        return self.physics.get_state(self._state_signature), self._goal_view.copy()

    def step_states(self, states: np.ndarray, actions: np.ndarray, step_count: int) -> np.ndarray:
        """Return `states` [..., S] after `step_count` control steps under `actions` [..., A].

        The leading axes of `states` and `actions` broadcast.
        """
        rows, ids = self._load_batch(states, actions)
        self._batch.step(ids, step_count * self._substep_count)
        self._check_warnings()
        return rows.copy()

    def step_states_with_rewards(
        self, states: np.ndarray, goals: np.ndarray, actions: np.ndarray, step_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Step `states` [N, S] as `step_states` does, and also return the summed rewards [N]."""
        rows, ids = self._load_batch(states, actions)
        fields = {
            name: np.empty((step_count, len(states), *view.shape[1:]))
            for name, view in self._reward_views.items()
        }
        for step in range(step_count):
            # As in dm_control, a reward reads the derived fields of the state after the step.
            self._batch.step(ids, self._substep_count, stage=self._mujoco.mjtStage.mjSTAGE_VEL)
            for name, view in self._reward_views.items():
                fields[name][step] = view[: len(states)]
        self._check_warnings()
        rewards = self.spec.compute_reward(self._model, fields, goals)
        # Sequential: the pairwise order of `sum` would depend on N and change the last bit.
        return rows.copy(), np.add.accumulate(rewards)[-1]

    def get_controllable(self, states: np.ndarray) -> np.ndarray:
        """Map `states` [..., S] to the factors [..., C] that `controllable_names` lists."""
        angles = states[..., self._angle_indices] * self._angle_multipliers
        parts = np.sin(angles), np.cos(angles), states[..., self._linear_indices]
        return np.concatenate(parts, axis=-1)

    def render_frames(
        self, states: np.ndarray, goals: np.ndarray, edits: Sequence[SceneEdits], background: bool
    ) -> np.ndarray:
        """Render `states` [N, S] with `goals` [N, G] and N `edits` to uint8 [N, H, W, 3].

        Without `background`, the sky and the task's `background_geom` are black.
        """
        camera = self._cameras[background]

        def build_scene(state: np.ndarray, goal: np.ndarray, frame_edits: SceneEdits) -> Any:
            data = self.load_state(state, goal)
            for distractor, distractor_state in frame_edits:
                distractor.edit_data(distractor_state, data)
            scene = camera.build_scene(data)
            for distractor, distractor_state in frame_edits:
                distractor.edit_scene(distractor_state, scene)
            return scene

        return camera.render_frames(map(build_scene, states, goals, edits, strict=True))

    def add_body_copy(
        self, scene: Any, state: np.ndarray, offset: np.ndarray, rgba: np.ndarray
    ) -> None:
        """Add the moving geoms of `state` to `scene`, shifted by `offset` [3], in one color."""
        mujoco, model, data, first_index = self._mujoco, self._model, self._copy_data, scene.ngeom
        mujoco.mj_setState(model, data, state, self._state_signature)
        mujoco.mj_fwdKinematics(model, data)
        if self.spec.hidden_joint:  # The copy would leave the view of the tracking camera.
            offset = offset.copy()
            offset[0] += self._data.subtree_com[1, 0] - data.subtree_com[1, 0]
        mujoco.mjv_addGeoms(model, data, *self._copy_options, mujoco.mjtCatBit.mjCAT_DYNAMIC, scene)
        for geom in scene.geoms[first_index : scene.ngeom]:
            geom.pos += offset
            geom.rgba = rgba

    def load_state(self, state: np.ndarray, goal: np.ndarray) -> Any:
        """Write one state and goal into `physics`, update its kinematics, and return its MjData."""
        self._goal_view[:] = goal
        self._mujoco.mj_setState(self._model, self._data, state, self._state_signature)
        if self._model.ntendon:  # A tendon's color depends on whether its limit is active.
            self._mujoco.mj_fwdPosition(self._model, self._data)
        else:
            self._mujoco.mj_fwdKinematics(self._model, self._data)
        return self._data

    def _configure_visuals(self, model: Any) -> None:
        _, render_quality, image_size, black_background = self._init_args
        buffer, quality = model.vis.global_, model.vis.quality
        if render_quality == "fast":
            buffer.offwidth = buffer.offheight = image_size
            quality.shadowsize = 0
            quality.numslices, quality.numstacks, quality.numquads = 10, 4, 1
            # Lighting is computed at vertices, so on coarse meshes cartpole's rail would fade out.
            model.material("decoration").emission = 0.3
        else:
            buffer.offwidth = max(buffer.offwidth, image_size)
            buffer.offheight = max(buffer.offheight, image_size)
        # A material of their own in both qualities, so that the color factors are the same.
        highlight = model.material("self_highlight")
        highlight.rgba = (
            _HIGHLIGHT_RGBA if render_quality == "fast" else model.material("self").rgba
        )
        for name in self.spec.highlighted_geoms:
            model.geom(name).matid = highlight.id
        if black_background and self.spec.background_geom:
            model.geom(self.spec.background_geom).group = BACKGROUND_GEOM_GROUP

    def _set_physics(self, physics: Any) -> None:
        task, render_quality, image_size, _ = self._init_args
        self.physics, self._model, self._data = physics, physics.model.ptr, physics.data.ptr
        goal_geom, stock = self.spec.goal_geom, render_quality == "stock"
        self._goal_view = self._model.geom(goal_geom).pos[:2] if goal_geom else np.empty(0)
        asset_key, skybox = (task, render_quality), stock or not self.spec.background_geom
        self._cameras = {
            drawn: Camera(self._model, image_size, asset_key, drawn and skybox, drawn, stock)
            for drawn in (False, True)
        }
        self._copy_data = self._mujoco.MjData(self._model)
        self._copy_options = self._mujoco.MjvOption(), self._mujoco.MjvPerturb()
        self._batch: Any = None

    def _index_controllable(self) -> tuple[str, ...]:
        """Locate the controllable factors in a state vector, and return their names."""
        mujoco, model = self._mujoco, self._model
        joints = [model.joint(index) for index in range(model.njnt)]  # Each has one coordinate.
        wrapping = [j for j in joints if j.type[0] == mujoco.mjtJoint.mjJNT_HINGE and not j.limited]
        excluded_names = {self.spec.hidden_joint, *(joint.name for joint in wrapping)}
        linear = [joint for joint in joints if joint.name not in excluded_names]
        # A state vector starts with time, qpos and qvel.
        qpos_indices, qvel_indices = 1 + np.arange(2 * model.nq).reshape(2, -1)
        self._angle_indices = qpos_indices[[joint.id for joint in wrapping]]
        self._linear_indices = np.r_[qpos_indices[[joint.id for joint in linear]], qvel_indices]
        is_symmetric = [joint.name == self.spec.symmetric_joint for joint in wrapping]
        self._angle_multipliers = np.where(is_symmetric, 2.0, 1.0)
        return (
            *(f"{joint.name}_{function}" for function in ("sin", "cos") for joint in wrapping),
            *(joint.name for joint in linear),
            *(f"{joint.name}_velocity" for joint in joints),
        )

    def _load_batch(self, states: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, Any]:
        """Broadcast `states` and `actions` into the batch. Return a view of the rows, and ids."""
        shape = np.broadcast(states[..., 0], actions[..., 0]).shape
        row_count = math.prod(shape)
        if self._batch is None or self._batch.nsim < row_count:
            # One thread: rendering dominates a step, and callers parallelize across processes.
            self._batch = self._mujoco.batch.Batch(self._model, max(row_count, 1), nthread=1)
            self._control_view = self._batch.bind("ctrl")
            self._reward_views = {name: self._batch.bind(name) for name in self.spec.reward_fields}
        self._batch.set_models(self._model)  # Applies any edits that were made to `physics.model`.
        rows = self._batch.state[:row_count].reshape(*shape, states.shape[-1], copy=False)
        controls = self._control_view[:row_count].reshape(*shape, actions.shape[-1], copy=False)
        rows[:], controls[:] = states, actions
        return rows, None if row_count == self._batch.nsim else np.arange(row_count)

    def _check_warnings(self) -> None:
        # MuJoCo resets a simulation that diverges, and only increments a counter.
        warning_counts = self._batch.warning[..., 1]
        if np.count_nonzero(warning_counts):
            warning = self._mujoco.mjtWarning(int(warning_counts.any(axis=0).argmax()))
            self._batch = None
            raise RuntimeError(f"the physics state is invalid: MuJoCo reported {warning.name}")
