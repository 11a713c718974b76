import csv
import runpy
from collections import defaultdict
from statistics import fmean
from types import SimpleNamespace

import pytest

from adjepa_bench import UsageError, list_models, read_results
from adjepa_bench.models.config import build_config
from adjepa_bench.models.registry import find_model
from adjepa_bench.protocol import CONTROLS


@pytest.fixture(scope="module")
def tuning(repository):
    return SimpleNamespace(**runpy.run_path(str(repository / "benchmarks" / "tuning.py")))


@pytest.mark.parametrize(
    "name", sorted(set(list_models(adapters=False)) - {*CONTROLS, "anchored", "foreground"})
)
def test_model_has_four_distinct_trials(tuning, name):
    model_class = find_model(name).load()
    for trials in tuning.TRIALS[name].values():
        configs = [
            build_config(model_class, tuning.TrialCell(name, t, None).config) for t in trials
        ]
        assert trials[0] == {} and len(set(map(str, configs))) == 4


@pytest.mark.parametrize("name", ["gated", "repo", "raw-dynamics", "centered", "rssm"])
def test_defaults_are_the_trial_that_the_recorded_search_selects(tuning, repository, name):
    lines = (repository / "docs" / "results" / "tuning.csv").read_text().splitlines()
    scores = defaultdict(list)
    for row in csv.DictReader(lines):
        if (row["model"], row["observations"]) == (name, "vector"):
            scores[row["trial"]].append(float(row["overall"]))
    selected = tuning.select_trial({trial: fmean(values) for trial, values in scores.items()})
    changes = tuning.TRIALS[name]["vector"][list(scores).index(selected)]
    model_class = find_model(name).load()
    assert build_config(model_class, tuning.TrialCell(name, changes, None).config) == (
        model_class.Config()
    )


@pytest.mark.parametrize(
    ("means", "expected"),
    [
        ({"initial": 0.5, "a": 0.54, "b": 0.1}, "initial"),
        ({"initial": 0.5, "a": 0.56, "b": 0.7, "c": None}, "b"),
        ({"initial": None, "a": 0.9}, "undecided"),
    ],
)
def test_trial_replaces_initial_config_only_above_min_improvement(tuning, means, expected):
    assert tuning.select_trial(means) == expected


def test_table_averages_tasks_and_marks_failed_trials(tuning):
    scores = [("initial", 0.2), ("initial", 0.4), ("a=1", 0.9), ("a=1", None)]
    rows = [{"model": "m", "observations": "vector", "trial": t, "overall": s} for t, s in scores]
    assert "| `m` | vector | initial: 0.30; a=1: failed | initial |" in tuning.format_table(rows)


def test_untunable_model_is_rejected(tuning, tmp_path):
    with pytest.raises(UsageError, match="anchored"):
        tuning.tune_models(("anchored",), out=tmp_path)


def test_command_records_each_trial_and_resumes(tuning, tmp_path, monkeypatch):
    monkeypatch.setitem(tuning.TRIALS, "raw-dynamics", tuning.make_trials([{"rollout": 1}]))
    options = {"task": ("Synthetic-Linear-dw2-v0",), "jobs": 1, "budget": "smoke", "out": tmp_path}
    assert tuning.tune_models(("raw-dynamics",), **options) == []
    results = {result.config["rollout"]: result for result in read_results(tmp_path)}
    assert {(r.seed, r.training.batches, r.scores["mpc"]) for r in results.values()} == {
        (100, 5, None)
    }
    rows = csv.DictReader((tmp_path / "tuning.csv").read_text().splitlines())
    assert {row["trial"]: float(row["effect"]) for row in rows} == pytest.approx(
        {"initial": results[3].scores["effect"], "rollout=1": results[1].scores["effect"]}, abs=1e-4
    )

    modified = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("result.json")}
    assert tuning.tune_models(("raw-dynamics",), **options) == []
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("result.json")} == modified
