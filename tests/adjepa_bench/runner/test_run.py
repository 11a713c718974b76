"""`run`, as a user calls it."""

import getpass
import json
import socket
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import adjepa_bench
from adjepa_bench import UsageError
from adjepa_bench.protocol import DEFAULT_CONTROLS
from adjepa_bench.results.score_specs import HEADLINE
from adjepa_bench.runner.plots import save_score_plots

TASK = "Synthetic-Linear-dw2-v0"
SMOKE = ("--budget", "smoke", "--task", TASK, "--no-controls", "--threads", "1")


def test_run_prints_a_table_and_saves_its_files(cli, with_plots):
    arguments = ["run", "--model", "centered", "--model.latent-dim", 16, "--task", TASK]
    arguments += ["--budget", "smoke", "--threads", 1]
    completed = cli(*arguments)
    assert completed.status == 0, completed.err
    expected_words = (*DEFAULT_CONTROLS, *HEADLINE, "centered (latent_dim=16)", "Read overall")
    assert all(word in completed.out for word in expected_words)
    assert "supervised" not in completed.out and "rollout_error" not in completed.out
    assert "rollout_error" in cli(*arguments, "--all-scores").out

    (directory,) = Path("runs").glob(f"centered*/{TASK}/smoke-seed0")
    file_names = {"result.json", "curve.csv", "scores.png"}
    file_names |= {"weights.safetensors", "decoder.safetensors"}
    assert {path.name for path in directory.iterdir()} == file_names
    assert Image.open(directory / "scores.png").size[0] > 500
    text = (directory / "result.json").read_text()
    private_words = (str(Path.cwd()), f'"{getpass.getuser()}"', socket.gethostname())
    assert not any(word in text for word in private_words)
    result = json.loads(text)
    assert (result["latent_size"], result["training"]["batches"]) == (16, 20)
    assert result["config_changes"] == {"latent_dim": 16}


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_json_is_all_that_standard_output_holds(python, examples, tmp_path, jobs):
    arguments = ["run", "--model", f"{examples}/models.py:PrintsToStdout", *SMOKE, "--json"]
    arguments += ["--jobs", jobs, "--seed", "3", "--seed", "5"]
    completed = python(f"from adjepa_bench.cli import main; main({arguments})", tmp_path)
    seeds = [result["seed"] for result in json.loads(completed.stdout)]
    assert seeds == [3, 5], completed.stderr
    assert "hello from C" in completed.stderr


def test_scores_repeat_for_one_seed_and_differ_between_seeds(run_tiny):
    first, second = (run_tiny("gated", seed=[0, 1], out=out) for out in "ab")
    assert [result.scores for result in first] == [result.scores for result in second]
    assert first[0].scores != first[1].scores


def test_models_own_loop_is_recorded_with_its_use_of_reward(run_tiny, examples):
    (result,) = run_tiny(f"{examples}/models.py:OwnLoop")
    expected = {"loop": "own", "batches": 5, "selected_step": None, "collapsed": None}
    assert result.uses_reward and result.training.model_dump() == expected
    assert len(next(Path("runs").rglob("curve.csv")).read_text().splitlines()) == 6


def test_path_in_a_configuration_is_redacted(write_model, run_tiny, tmp_path):
    suffix = "    import dataclasses\n    @dataclasses.dataclass\n    class Config: note: str = ''"
    (result,) = run_tiny(write_model(tmp_path / "mine.py", 2, suffix), config={"note": "/home/ann"})
    assert "/ann" not in result.to_json() and tmp_path.name not in result.to_json()


def test_infinite_and_numpy_settings_are_stored_and_read_back(tiny_task, fast_options):
    task = adjepa_bench.get_task(tiny_task, nuisance_dim=np.int64(4))
    config = {"separation_threshold": float("inf")}
    (result,) = adjepa_bench.run("standard", task, config=config, **fast_options)
    assert result.training.collapsed and result.task_options == {"nuisance_dim": 4}
    (directory,) = Path("runs").glob("standard*/*/*")
    model = adjepa_bench.load_model("standard", directory, task, budget="smoke")
    assert model.spec.separation_threshold == np.inf


def test_broken_models_exit_1_after_the_others_and_leave_no_result(cli, examples):
    causes = {
        "WrongShape": "predict returned shape",
        "NotANumber": "predict returned NaN",
        "Diverges": "training diverged",
        "Raises": "KeyError: 'my own bug' (models.py, line",
        "ExceedsBudget": "more than its 20 batches",
        "Wide": "does not fit",
        "LongMemory": "context must be from 1 to 16",
        "HasUnregisteredBuffer": "encode differs after saving and loading",
    }
    models = [f"{examples}/models.py:{name}" for name in (*causes, "Tiny")]
    completed = cli(
        "run", "--model", *models, "--budget", "smoke", "--no-controls", "--jobs", 1, "--threads", 1
    )
    errors = [line for line in completed.err.splitlines() if line.startswith("error")]
    assert completed.status == 1 and "Traceback" not in completed.err
    for (name, cause), line in zip(causes.items(), errors, strict=True):
        assert name in line and cause in line
    assert "[16, 5], not [16, 8]" in errors[0]
    (result,) = adjepa_bench.read_results("runs")
    assert (result.model, result.task) == ("models.py:Tiny", "FourRooms-Distract-n30-v0")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"config": [{"latent_dim": 2}]}, "config must be a dict"),
        ({"config": {1: 2}}, "unknown Centered.Config field 1"),
        ({"budget": 500}, "budget: .*'smoke', 'quick' or 'paper' .found 500"),
        ({"jobs": "many"}, "jobs: .*integer"),
        ({"threds": 1}, "Did you mean 'threads'"),
        ({"device": []}, "device"),
        ({"seed": 0.5}, "seed must be an integer"),
        ({"seed": range(2**32)}, "limit of 10000 cells"),
        ({"seed": range(5000), "suite": "synthetic"}, "limit of 10000 cells"),
    ],
)
def test_invalid_option_is_refused_quickly(run_tiny, options, cause):
    start = time.process_time()
    with pytest.raises(UsageError, match=cause):
        run_tiny("centered", **options)
    assert time.process_time() - start < 2 and not list(Path().iterdir())


def test_markup_and_control_characters_stay_text(write_model, run_tiny, capsys, with_plots):
    suffix = "    def loss(self, batch): return {'$y^$': self.offset.bias.square().sum()}"
    run_tiny(write_model("[bold]$x^$\x1b[31m\u202e.py", 2, suffix))
    assert r"done: [bold]$x^$\x1b[31m\u202e.py:Model" in capsys.readouterr().err
    assert len(list(Path("runs").rglob("scores.png"))) == 1


def test_plot_that_cannot_be_written_is_reported(run_tiny):
    (result,) = run_tiny("action-only")
    (failure,) = save_score_plots([(result, Path("missing"))], [])
    assert "missing/scores.png" in failure
