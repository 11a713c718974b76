"""GL setup, which each test exercises in a new process."""

import pickle

import gymnasium as gym
import numpy as np
import pytest

import distractor_envs  # noqa: F401


def test_environment_unpickled_in_a_new_process_renders(python, tmp_path):
    env = gym.make("DMC-ReacherEasy-Occluded-v0")
    env.reset(seed=0)
    (tmp_path / "env.pickle").write_bytes(pickle.dumps(env))
    np.save(tmp_path / "expected.npy", env.step(np.ones(2))[0])
    process = python(
        """
import pickle, numpy as np
frame = pickle.load(open("env.pickle", "rb")).step(np.ones(2))[0]
assert np.abs(frame.astype(int) - np.load("expected.npy")).max() <= 1
""",
        cwd=tmp_path,
    )
    assert process.returncode == 0, process.stderr


def test_renders_when_dm_control_was_imported_first(python):
    process = python("""
from dm_control import suite
import gymnasium as gym
assert gym.make("distractor_envs:DMC-ReacherEasy-Clean-v0").reset()[0].std() > 5
""")
    assert process.returncode == 0, process.stderr


def test_torch_can_train_after_the_first_frame(python):
    process = python("""
import gymnasium as gym
env = gym.make("distractor_envs:DMC-ReacherEasy-Clean-v0")
before = env.reset(seed=0)[0]
import torch
torch.optim.Adam(torch.nn.Linear(1, 1).parameters()).step()
assert (env.reset(seed=0)[0] == before).all()
""")
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("backend", ["off", "glfw"])
def test_unusable_backend_error_names_the_fix(python, backend):
    process = python(
        "import gymnasium as g; g.make('distractor_envs:DMC-ReacherEasy-Clean-v0').reset()",
        MUJOCO_GL=backend,
    )
    assert f"MUJOCO_GL={backend}" in process.stderr and "libegl1" in process.stderr


def test_cgl_backend_renders_although_dm_control_rejects_its_name(python):
    # CGL exists only on macOS, so EGL's module stands in for it.
    process = python("""
import os, sys
os.environ["MUJOCO_GL"] = "egl"
import gymnasium as gym, mujoco.egl
sys.modules["mujoco.cgl"], os.environ["MUJOCO_GL"] = mujoco.egl, "CGL"
assert gym.make("distractor_envs:DMC-ReacherEasy-Clean-v0").reset()[0].std() > 5
assert os.environ["MUJOCO_GL"] == "CGL"
""")
    assert process.returncode == 0, process.stderr


def test_spawned_workers_match_the_parent_and_forked_workers_raise(python):
    process = python("""
import gymnasium as gym, numpy as np, pytest
name = "distractor_envs:DMC-ReacherEasy-Occluded-v0"
def render_frames(mode, **options):
    envs = gym.make_vec(name, 1, mode, options)
    try:
        return envs.reset(seed=0)[0].astype(int)
    finally:
        envs.close()
forked_early = render_frames("async", context="fork")
expected = render_frames("sync")
assert np.abs(forked_early - expected).max() <= 1
assert np.abs(render_frames("async", context="spawn") - expected).max() <= 1
with pytest.raises(RuntimeError, match="spawn"):
    render_frames("async", context="fork")
""")
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    ("module", "env_id", "extra"),
    [("dm_control", "DMC-CheetahRun-Clean-v0", "dmc"), ("ale_py", "Freeway-RAM-fs4-v0", "atari")],
)
def test_a_missing_extra_names_the_install_command(python, tmp_path, module, env_id, extra):
    process = python(
        f"""
import sys; sys.modules["{module}"] = None
from adjepa_bench.cli import main
main(["run", "--model", "blind", "--task", "{env_id}"])
""",
        cwd=tmp_path,
    )
    assert process.returncode == 2 and f'pip install ".[{extra}]"' in process.stderr
    assert ("--no-deps" in process.stderr) == (extra == "dmc")
    assert "Traceback" not in process.stderr
