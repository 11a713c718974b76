"""The page that `diagnose` writes."""

import base64
import html
import io
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import adjepa_bench
from adjepa_bench.scores.context import ScoringContext
from adjepa_bench.scores.evaluator import ModelEvaluator
from adjepa_bench.scores.goal_episodes import run_policies
from adjepa_bench.scores.mpc import make_model_policies
from adjepa_bench.tools.diagnosis import accuracy, animations, figures, rendering, sensitivity
from tests.examples.datasets import make_dataset
from tests.examples.exact_models import Exact, LinearSynthetic
from tests.examples.faulty_models import IgnoresActions

GRID, LINEAR = "FourRooms-Distract-n30-v0", "Synthetic-Linear-dw16-v0"
OPTIONS = ("--budget", "smoke", "--no-controls", "--threads", "1")
MARKUP = "<img src=x onerror=alert(1)>\u202e"
USER_CODE = f"""
from dataclasses import dataclass

import gymnasium as gym

from adjepa_bench import WorldModel
from tests.examples.envs import Walk


class NamedWalk(Walk):
    metadata = {{"render_modes": ["rgb_array"]}}
    factor_names = {{"controllable": [{MARKUP!r}]}}

    def __init__(self, asset=None, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def render(self):
        raise RuntimeError({MARKUP!r})


class Mine(WorldModel):
    @dataclass
    class Config:
        note: str = ""

    def encode(self, obs, actions):
        return obs[:, -1].float()

    def predict(self, z, action):
        return z


gym.register("NamedWalk-v0", NamedWalk)
"""


def make_context(model_class, task, config=None, **budget_changes):
    model = model_class(adjepa_bench.make_spec(task, "smoke"), config)
    dataset = make_dataset(task, **{"decoder_steps": 200} | budget_changes)
    return ScoringContext(ModelEvaluator(model, torch.device("cpu")), dataset)


def read_frames(panel):
    image = Image.open(io.BytesIO(base64.b64decode(panel.uri.partition(",")[2])))
    return np.asarray(image).reshape(panel.frame_count, panel.height, panel.width, -1)


def list_missing_reasons(page):
    return [html.unescape(reason) for reason in re.findall("Not shown: (.*?)<", page)]


@pytest.fixture(scope="module")
def grid_context():
    return make_context(Exact, GRID, Exact.Config(inverted=True))


def test_discrete_effects_of_an_inverted_model_point_the_other_way(grid_context):
    (figure,) = accuracy.plot_action_effects(grid_context).figures
    assert len(figure.charts) == 5
    rows = figure.charts[0].paths[1][0]  # of the action "up"
    assert rows.label == "row" and rows.x.median() < -0.2
    assert rows.y.median() == pytest.approx(-float(rows.x.median()), abs=0.02)


def test_continuous_effects_are_the_slopes_of_the_rule():
    task = "Synthetic-Continuous-dw16-v0"
    context = make_context(LinearSynthetic, task, LinearSynthetic.Config(step=0.15))
    std = context.dataset.get_split("decoder")["controllable"].reshape(-1, 2).std(0)
    (figure,) = accuracy.plot_action_effects(context).figures
    for dimension, chart in enumerate(figure.charts):
        for factor, (series, _) in enumerate(chart.paths[1:]):
            slope = 0.3 / std[factor] * (factor == dimension)
            assert series.x.median() == pytest.approx(slope, abs=0.01)
            assert series.y.median() == pytest.approx(slope / 2, abs=0.02)


def test_rollout_draws_the_states_of_the_real_and_of_the_inverted_moves(grid_context):
    def find_agent(frames):
        return np.argwhere((frames[:, ::16, ::16] == (240, 130, 30)).all(-1))[:, 1:]

    figure = animations.animate_rollouts(grid_context).figures[0]
    real, true, predicted = (find_agent(read_frames(panel)) for panel in figure.panels)
    expected = grid_context.dataset.get_split("test")["controllable"][0, 17:34]
    assert np.array_equal(real, expected) and np.array_equal(true, expected)
    decoded = np.stack([chart.paths[1][0].y for chart in figure.charts], axis=1)
    assert np.array_equal(predicted, decoded.round()) and not np.array_equal(predicted, true)


def test_features_respond_to_exactly_the_entries_that_the_model_reads(grid_context):
    rows = accuracy.sample_rows(grid_context.test_rows, 2)
    entries = np.arange(4 * 13 * 13).reshape(4, 13, 13)
    responses = sensitivity.measure_responses(grid_context, rows, entries).reshape(2, 2, 4, 13, 13)
    expected = np.zeros((2, 4, 13, 13), bool)
    observations = rows.get("observations").numpy()
    expected[:, 1], expected[:, 3, 0] = observations[:, 1], observations[:, 3, 0]
    assert np.array_equal(responses[:, 0] > 0, expected)
    assert responses[:, 1, 3].max() < 0.05 * responses[:, 1, 1].max()  # the decoded state


def test_planner_episodes_are_those_that_mpc_scores():
    context = make_context(IgnoresActions, LINEAR, goal_episodes=4, decoder_steps=50)
    goal = context.dataset.task.goal
    policies = {"mpc": make_model_policies(context, goal)["mpc"]}
    expected = run_policies(policies, context.dataset, goal)["mpc"][:3]
    section = animations.animate_planner(context)
    distances = [min(figure.charts[0].paths[-1][0].y[1:]) for figure in section.figures]
    assert distances == pytest.approx(expected)


@pytest.mark.parametrize("domain", ["ReacherEasy", "CupCatch"])
def test_drawn_pose_is_the_clean_frame_of_that_state(domain):
    with adjepa_bench.get_task(f"DMC-{domain}-Clean-v0").make_env("test") as env:
        env.reset(seed=3)
        for _ in range(3):
            expected, *_, info = env.step(np.ones(2, np.float32))
    task = adjepa_bench.get_task(f"DMC-{domain}-Occluded-v0")
    states = np.stack([info["controllable"], np.full_like(info["controllable"], 1e9)])
    frame, diverged = rendering.render_states(task, "test", 3, states)
    assert np.abs(frame - expected.astype(int)).mean() < 0.01 < np.abs(diverged - frame).mean()


@pytest.mark.parametrize("values", [[0.0, 0.0], [5.0, 5.0], [-1e30, 1e-30], [1e-9, 3e-9]])
def test_chart_keeps_any_range_inside_its_axes(values):
    chart = figures.make_identity_chart("", [figures.Series(values, values)], "x", "y")
    x, y = np.array(re.findall(r"[ML](\S+?) ([\d.]+)", chart.paths[1][1]), float).T
    assert figures.LEFT <= x.min() <= x.max() <= figures.RIGHT and len(chart.x_ticks) >= 2
    assert figures.TOP <= y.min() <= y.max() <= figures.BOTTOM


def test_page_of_a_cell_with_changed_settings_and_another_task(cli, examples, tmp_path):
    model = f"{examples}/faulty_models.py:Drifting"
    tasks = f"--task {LINEAR} --task.nuisance-speed 2 --policy smooth --batches 7"
    eval_tasks = f"--eval-task {LINEAR} --eval-task.nuisance-speed 3"
    assert cli("run", "--model", model, *f"{tasks} {eval_tasks}".split(), *OPTIONS).status == 0
    (directory,) = tmp_path.glob("runs/*/*-to-*/smoke-7-seed0")
    shutil.copy(examples / "faulty_models.py", tmp_path)  # found without --model

    output = cli("diagnose", directory, "--threads", 1)
    assert output.status == 0 and ": drifts. " in output.out, output.err
    page = (directory / "diagnosis.html").read_text("utf-8")
    assert "<strong>Drifts</strong>" in page and f"scored on {LINEAR}, nuisance_speed=3" in page
    assert not list_missing_reasons(page) and 'class="notice"' not in page
    assert page.count('class="animation"') == 6
    assert all(uri.startswith(("data:", "#")) for uri in re.findall('(?:src|href)="(.*?)"', page))


def test_users_model_and_environment(cli, tmp_path):
    (source := tmp_path / "code" / "mine.py").parent.mkdir()
    source.write_text(USER_CODE, "utf-8")
    flags = [
        "--model",
        f"{source}:Mine",
        "--task",
        f"{source}:NamedWalk-v0",
        "--task.asset",
        source,
    ]
    assert cli("run", *flags, "--model.note", MARKUP, *OPTIONS).status == 0
    (directory,) = tmp_path.glob("runs/*/*/smoke-seed0")
    path = directory / "diagnosis.html"

    def get_error(*arguments):
        output = cli("diagnose", directory, *arguments)
        assert output.status == 2
        return output.err

    assert "--model path/to/file.py:Class" in get_error()
    assert "--task.asset" in get_error(*flags[:4])
    path.write_text("my notes")
    assert "already exists" in get_error(*flags) and path.read_text() == "my notes"
    path.unlink()

    assert cli("diagnose", directory, *flags, "--threads", 1).status == 0
    page = path.read_text("utf-8")
    assert "<img src=x" not in page and "\u202e" not in page and "&lt;img src=x" in page
    effects, rollouts, planning = list_missing_reasons(page)
    assert "no counterfactual" in effects and "RuntimeError" in rollouts and "no goal" in planning

    other_source = tmp_path / "mine.py"
    other_source.write_text(USER_CODE.replace("return z", "return 2 * z"), "utf-8")
    assert "the model mine.py:Mine has changed" in get_error(*flags[2:])
    (directory / "weights.safetensors").write_bytes(b"")
    assert "is not the file that the result scored" in get_error(*flags)
    assert path.read_text("utf-8") == page


def test_page_warns_if_it_does_not_reproduce_the_stored_scores(tmp_path):
    task = replace(adjepa_bench.get_task(LINEAR), goal=None)
    (result,) = adjepa_bench.run(
        "oracle", task, budget="smoke", out=tmp_path, controls=False, threads=1
    )
    (path,) = tmp_path.glob("*/*/*/result.json")
    changed = result.model_copy(update={"scores": result.scores | {"effect_4": 0.5}})
    path.write_text(changed.to_json())
    page = adjepa_bench.diagnose(path.parent, task=task, threads=1).read_text("utf-8")
    assert re.findall(r"effect_\d+ is now .*?\. ", page) == ["effect_4 is now 1.00, not 0.50. "]
    (path.parent / "decoder.safetensors").unlink()  # A refitted decoder gives the same page.
    assert adjepa_bench.diagnose(path.parent, task=task, threads=1).read_text("utf-8") == page


def test_directory_without_a_current_cell_is_refused(cli, repository, tmp_path):
    assert "Name one cell" in cli("diagnose", tmp_path).err
    directory = next((repository / "tests/adjepa_bench/runner/protocol_1/runs").glob("*/*/*/"))
    assert "under protocol 1" in cli("diagnose", directory).err
