"""Grids of model and task settings, and budgets of one's own."""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import adjepa_bench
from adjepa_bench import UsageError
from adjepa_bench.cli.flags import parse_model_grid, parse_task_grid
from adjepa_bench.runner import sweep

CONFIG_SOURCE = """
    import dataclasses
    @dataclasses.dataclass
    class Config:
        import dataclasses
        widths: tuple[int, ...] = (4,)
        window: tuple[int, int] | None = None
        size: int | None = None
        note: str = ""
        shared: bool = True
        @dataclasses.dataclass
        class Optimizer:
            rate: float = 0.1
        optimizer: Optimizer = dataclasses.field(default_factory=Optimizer)
"""


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--model.widths 8 16", [{"widths": [8, 16]}]),
        ("--model.widths 8 16 --model.widths 2", [{"widths": [8, 16]}, {"widths": [2]}]),
        ("--model.window 1 2", [{"window": [1, 2]}]),
        ("--model.size=-1 None", [{"size": -1}, {"size": None}]),
        ("--model.note 1 b", [{"note": "1"}, {"note": "b"}]),
        ("--model.shared --model.no-shared", [{"shared": True}, {"shared": False}]),
        ("--model.optimizer.rate 1 2", [{"optimizer": {"rate": rate}} for rate in (1.0, 2.0)]),
        (
            "--model.size 1 2 --model.note a b",
            [{"size": s, "note": n} for s in (1, 2) for n in "ab"],
        ),
    ],
)
def test_model_flags_give_a_grid_unless_the_field_is_a_list(write_model, flags, expected):
    model = write_model("mine.py", 2, CONFIG_SOURCE)
    assert list(parse_model_grid([model], flags.split())) == expected


def test_task_values_are_literals_or_strings():
    flags = "--task.a-b=1 0.5 --task.a_b true None [1,2] roll NaN 1in '7' --task.c --task.no-d"
    assert parse_task_grid(flags.split()).axes == {
        "a_b": [1, 0.5, True, None, [1, 2], "roll", "NaN", "1in", "7"],
        "c": [True],
        "d": [False],
    }


def test_command_and_function_name_the_same_cells(cli, run_tiny, tiny_task, monkeypatch):
    monkeypatch.setattr(sweep, "resolve_tasks", lambda *_: [tiny_task])
    flags = "--model.latent-dim 2 4 4 --task.nuisance-speed 0 1 1.0 --threads 1 --jobs 1 --json"
    completed = cli(*f"run --model centered blind --budget smoke --no-controls {flags}".split())
    assert completed.err.splitlines()[0] == "6 cells"
    assert (
        "centered (latent_dim=4) on Synthetic-Linear-dw2-v0 (nuisance_speed=1.0)" in completed.err
    )
    assert [(r["config_changes"], r["task_options"]) for r in completed.json()] == [
        (config, {"nuisance_speed": speed})
        for config in ({"latent_dim": 2}, {"latent_dim": 4}, {})
        for speed in (0.0, 1.0)
    ]
    assert [result["latent_size"] for result in completed.json()[:4]] == [2, 2, 4, 4]

    grid = {"model.latent_dim": (2, 4), "task.nuisance_speed": np.linspace(0, 1, 2)}
    results = run_tiny(["centered", "blind"], grid=grid)
    assert [result.model_dump() for result in results] == completed.json()
    assert len(adjepa_bench.read_results("runs")) == 6


def test_changed_task_scores_like_the_id_with_those_settings(tiny_model, tiny_task, fast_options):
    budgets = {"smoke": replace(tiny_task.get_budget("smoke"), goal_episodes=4)}
    tasks = (adjepa_bench.get_task(f"FourRooms-Distract-n{n}-v0") for n in (0, 30))
    n0, n30 = (replace(task, budgets=budgets, goal=replace(task.goal, steps=8)) for task in tasks)
    (expected,) = adjepa_bench.run(tiny_model, n30, **fast_options)
    (changed,) = adjepa_bench.run(tiny_model, n0, grid={"task.n_distractors": [30]}, **fast_options)
    assert changed.scores == expected.scores and changed.scores["mpc_latent"] is not None
    goal_env = adjepa_bench.get_task(n0, **changed.task_options).make_env("goal")
    assert goal_env.reset(seed=0)[1]["nuisance"].sum() == 30


def test_own_number_of_batches_is_kept_apart(run_tiny, tiny_task, tiny_model):
    for batch_count in (None, 5, 7):  # 5 is also the standard number.
        (result,) = run_tiny(tiny_model, batches=batch_count)
        assert result.training.batches == (batch_count or 5)
    differences = adjepa_bench.compare(tiny_model, tiny_model, scores=("overall",))
    assert [row.budget for row in differences] == ["smoke", "smoke-5", "smoke-7"]
    (directory,) = Path("runs").glob("*/*/smoke-7-seed0")
    model = adjepa_bench.load_model(tiny_model, directory, tiny_task, budget=result.budget)
    assert (model.spec.budget.name, model.spec.budget.batches) == ("smoke", 7)


def test_task_help_lists_settings_with_the_defaults_of_the_id(cli):
    text = cli("run", "--task", "FourRooms-Distract-n10-v0", "--task.help").out
    assert "--task.n-distractors int (default: 10)\n      The number of distractor cells" in text
    text = cli("run", "--task", "DMC-CheetahRun-Occluded-v0", "--task.help").out
    assert "--task.n-occluders" in text and "--task.regime" not in text


def test_large_grid_is_refused_before_its_values_are_parsed(cli):
    values = [str(value) for value in range(1, 61)]
    flags = ["--model.latent-dim", *values, "--task.n-distractors", *values, "--seed", *values]
    cli("run", "--model", "centered", "--jobs", 0)  # Imports are not timed.
    start = time.process_time()
    completed = cli("run", "--model", "centered", *flags)
    assert completed.status == 2 and "limit of 10000 cells" in completed.err
    assert time.process_time() - start < 1 and not list(Path().iterdir())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"grid": [1]}, "grid must be a dict"),
        ({"grid": {"latent_dim": [1]}}, "must be model.NAME or task.NAME"),
        ({"grid": {"task.mixing": "linear"}}, "must be a list"),
        ({"grid": {"task.mixing": []}}, "must be a list"),
        ({"grid": {"model.latent_dim": [1]}, "config": {"latent_dim": 2}}, "both config and grid"),
        ({"grid": {"model.latent_dim": range(1, 2**40)}}, "limit of 10000 cells"),
    ],
)
def test_invalid_grid_is_refused(run_tiny, options, cause):
    with pytest.raises(UsageError, match=cause):
        run_tiny("centered", **options)
