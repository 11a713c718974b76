import json

import gymnasium as gym
import pytest

import adjepa_bench
from adjepa_bench import UsageError, get_task, list_tasks
from adjepa_bench.tasks import golden
from adjepa_bench.tasks.inspection import inspect_environment
from adjepa_bench.tasks.record_golden import check_builtin_contract
from distractor_envs import four_rooms, synthetic

SYNTHETIC = "Synthetic-Linear-dw2-v0"


@pytest.fixture
def unchecked(monkeypatch):
    """Forget which tasks this process has checked."""
    monkeypatch.setattr(golden, "_checked_registrations", {})


@pytest.mark.parametrize("task_id", list_tasks())
def test_builtin_task_reproduces_its_golden_trajectory(task_id):
    task = get_task(task_id)
    env_metadata = inspect_environment(task)
    assert env_metadata.has_foresee and env_metadata.has_twins
    assert env_metadata.options == task.standard_options
    assert task.action_space in (None, env_metadata.action_space)


@pytest.mark.parametrize(
    "task_id",
    ["FourRooms-Correlated-n30-v0", "Synthetic-Continuous-dw16-v0", "Freeway-RAM-fs2-v0"],
)
def test_builtin_environment_keeps_the_contract(task_id):
    check_builtin_contract(get_task(task_id))


@pytest.mark.parametrize(
    ("task_id", "changes", "array"),
    [
        ("FourRooms-Distract-n30-v0", {"n_distractors": 29}, "observations"),
        ("FourRooms-Distract-n30-v0", {"episode_steps": 49}, "observations"),
        ("Synthetic-Linear-dw2-v0", {"nuisance_speed": 1.001}, "observations"),
        ("Synthetic-Linear-dw2-v0", {"goal": (0.6, 0.61)}, "rewards"),
        ("Freeway-RAM-fs4-v0", {"frameskip": 5}, "controllable"),
        ("DMC-CartpoleSwingup-Occluded-v0", {"action_repeat": 5}, "controllable"),
        ("DMC-CartpoleSwingup-Occluded-v0", {"n_occluders": 15}, "nuisance"),
    ],
)
def test_changed_default_is_refused(task_id, changes, array, unchecked, monkeypatch):
    for name, value in changes.items():
        monkeypatch.setitem(gym.spec(task_id).kwargs, name, value)
    with pytest.raises(UsageError, match=f"not version 1 .*{array}"):
        inspect_environment(get_task(task_id))


def test_run_refuses_an_edited_constant_even_with_other_arguments(unchecked, monkeypatch, tmp_path):
    monkeypatch.setattr(synthetic, "STEP_SIZE", 0.301)
    for task in (SYNTHETIC, get_task(SYNTHETIC, nuisance_dim=6)):
        with pytest.raises(UsageError, match="golden trajectory differs"):
            adjepa_bench.run("untrained", task, budget="smoke", out=tmp_path, progress=False)
    assert not list(tmp_path.rglob("result.json"))


def test_edited_vector_environment_is_refused(unchecked, monkeypatch):
    counterfactual = four_rooms.FourRoomsVectorEnv.counterfactual
    monkeypatch.setattr(
        four_rooms.FourRoomsVectorEnv, "counterfactual", lambda *args: 2 * counterfactual(*args)
    )
    with pytest.raises(UsageError, match="differs in twin/counterfactuals"):
        inspect_environment(get_task("FourRooms-Distract-n0-v0"))


def test_rounding_error_is_tolerated(unchecked, monkeypatch):
    monkeypatch.setattr(synthetic, "STEP_SIZE", synthetic.STEP_SIZE * (1 + 1e-6))
    assert inspect_environment(get_task(SYNTHETIC)).has_counterfactuals


def test_new_family_is_discovered_recorded_and_versioned(python, examples, tmp_path):
    (tmp_path / "walk_family.py").write_text(
        (examples / "envs.py").read_text()
        + """
from adjepa_bench.tasks.base import Task
from adjepa_bench.tasks.families.synthetic import BUDGETS
SUITE, TASKS = "walk", [Task("BranchingWalk-v0", BUDGETS, version=3)]
"""
    )
    done = python(f"""
from adjepa_bench.tasks import families
families.__path__.append({str(tmp_path)!r})
from adjepa_bench.errors import UsageError
from adjepa_bench.tasks.inspection import inspect_environment
from adjepa_bench.tasks.record_golden import record_missing_trajectories
from adjepa_bench.tasks.registry import get_task, list_tasks
task = get_task(*list_tasks("walk"))
try:
    inspect_environment(task)
except UsageError as error:
    print(error)
print(record_missing_trajectories(), record_missing_trajectories())
print(inspect_environment(task).options)
""")
    refusal, recorded_ids, options = done.stdout.splitlines() or pytest.fail(done.stderr)
    assert "version 3 has no golden trajectory" in refusal and "record_golden" in refusal
    assert (recorded_ids, options) == ("['BranchingWalk-v0'] []", "{}")
    records = json.loads((tmp_path / "walk_family.golden.json").read_bytes())
    assert records["BranchingWalk-v0"]["version"] == 3
