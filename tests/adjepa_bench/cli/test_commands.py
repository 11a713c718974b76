"""Dispatch, help and usage errors."""

from importlib import metadata
from pathlib import Path

import pytest
from PIL import Image

from adjepa_bench.cli.flags import merge_list_flags
from distractor_envs import IDS


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run", "at least one model"),
        ("rnu", "Did you mean 'run'"),
        ("run --model centred", "Did you mean 'centered'"),
        (
            "run --model blind --task FourRooms-Distract-n30",
            "Did you mean 'FourRooms-Distract-n30-v0'",
        ),
        ("run --model blind --task CartPole-v1", "info['controllable']"),
        ("run --model blind --suite cor", "Did you mean 'core'"),
        ("run --model missing.py:Mine", "no such file"),
        ("run --model \x1b[31m\u202e.py:Mine", r"\x1b[31m\u202e.py"),
        ("run --model no_such_module:Mine", "cannot import"),
        ("run --model json:JSONDecoder", "not a subclass"),
        ("run --model adjepa_baselines.jepa_variants:Centred", "Did you mean 'Centered'"),
        ("run --model centered --model.latent-din 3", "Did you mean '--model.latent-dim'"),
        ("score --model centered --model.latent-dim 3 --model.latent_dim=4", "only `run` takes"),
        ("check anchored --model.centered --model.no-centered", "only `run` takes a grid"),
        ("check centered --task.n-distractors 3", "not a flag of this command"),
        ("score --model blind --task.n-distractors 3 4", "one task"),
        ("run --model blind --task.n-distractor 3", "Did you mean 'n_distractors'"),
        ("run --model blind --task.n-distractors 3 170", "n_distractors must be"),
        ("run --model blind --task.n-distractors", "n_distractors must be"),
        ("run --model blind --task.goal 1 1", "goal must be (row, column)"),
        ("run --model blind --task DMC-ReacherEasy-Clean-v0 --task.regime video", "another id"),
        ("run --model blind --batches 0", "batches must be from 1"),
        ("run --model blind --seed -1", "seed must be"),
        ("run --model blind --jobs 0", "jobs must be"),
        ("run --model blind --device gpu --device cpu", "'gpu'"),
        ("run --model blind --shard 2/2", "i from 0 to n-1"),
        ("run --model blind --video-dir .", "none of the tasks"),
        ("run --model blind --task DMC-ReacherEasy-Video-v0 --video-dir .", "0 distinct clips"),
        ("run --model blind --out a-file/runs", "cannot write"),
        ("score --model blind --device cpu cpu", "one device"),
        ("show Freeway-RAM-fs4-v0 --out picture.txt", ".gif or .png"),
        ("new 3d", "a letter"),
        ("new torch", "shadows a module"),
    ],
)
def test_usage_error_exits_2_with_one_message(cli, arguments, cause):
    Path("a-file").touch()
    completed = cli(*arguments.split())
    assert completed.status == 2 and cause in completed.err
    assert len(completed.err.splitlines()) == 1 and not list(Path().rglob("*.json"))


@pytest.mark.parametrize(("value", "cause"), [("0", "greater than 0"), ("wide", "latent-dim")])
def test_invalid_model_flag_exits_2(cli, value, cause):
    completed = cli("run", "--model", "centered", "--model.latent-dim", value)
    assert completed.status == 2 and cause in completed.err


def test_repeated_list_flags_are_merged():
    arguments = "run --seed 0 1 --jobs 2 --model=a --seed=2 --model b --json"
    expected = "run --seed 0 1 2 --jobs 2 --model a b --json"
    assert merge_list_flags(arguments.split()) == expected.split()


def test_version_is_that_of_the_installed_package(cli):
    assert cli("--version").out == f"adjepa-bench {metadata.version('adjepa-bench')}\n"


def test_help_and_list_do_not_import_torch(python, cli):
    completed = python("""
import sys
from adjepa_bench.cli import COMMANDS, main
for arguments in [[], ["--version"], ["list"], *([name, "--help"] for name in COMMANDS)]:
    try:
        main(arguments)
    except SystemExit as stop:
        assert not stop.code
assert not {"torch", "mujoco", "matplotlib"} & set(sys.modules)
""")
    assert completed.returncode == 0, completed.stderr
    assert all(env_id in completed.stdout for env_id in IDS)
    assert "centered" in cli("list", "--json").json()["models"]
    model_help = cli("run", "--model", "centered", "--model.help")
    assert "--model.latent-dim" in model_help.out + model_help.err


@pytest.mark.parametrize(
    "task",
    [
        "FourRooms-Distract-n30-v0",
        "Synthetic-Linear-dw2-v0",
        "DMC-CheetahRun-Video-v0",
        "Freeway-RAM-fs4-v0",
    ],
)
def test_show_draws_two_different_views(cli, task):
    assert cli("show", task, "--steps", 4).status == 0
    with Image.open(f"{task}.gif") as image:
        assert image.n_frames == 5
        assert image.crop((0, 14, 192, 206)).tobytes() != image.crop((196, 14, 388, 206)).tobytes()
