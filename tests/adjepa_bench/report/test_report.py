"""The `report` command and `to_dataframe`, on results with chosen scores."""

import csv
import io
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image
from scipy import stats

import adjepa_bench

OCCLUDED = "DMC-CheetahRun-Occluded-v0"
SCORES_BY_COUNT = {0: [0.9, 0.8, 1.0], 10: [0.7, 0.6, 0.5], 60: [0.1, 0.3, 0.0]}


@pytest.fixture
def write_sweep(write_result):
    def write(**changes):
        for count, values in SCORES_BY_COUNT.items():
            for seed, value in enumerate(values):
                write_result(value, seed=seed, task_options={"n_distractors": count}, **changes)

    return write


@pytest.fixture
def read_rows(cli):
    def read(*arguments):
        completed = cli("report", "--format", "csv", *arguments)
        assert completed.status == 0, completed.err
        return list(csv.DictReader(io.StringIO(completed.out)))

    return read


@pytest.fixture
def read_curves(cli):
    """Return the rows of each curve table, by title, with cells separated by `|`."""

    def read(*arguments):
        completed = cli("report", *arguments)
        assert completed.status == 0, completed.err
        tables = (re.sub("  +", "|", text).splitlines() for text in completed.out.split("\n\n"))
        return {t[0]: [t[1], *t[3:]] for t in tables if t[0].startswith("overall against")}

    return read


def test_intervals_area_and_half_point_match_their_definitions(write_sweep, read_rows):
    write_sweep()
    rows, values = read_rows(), np.array(list(SCORES_BY_COUNT.values()))
    assert [row["task.n_distractors"] for row in rows] == ["0", "10", "60"]
    areas = np.trapezoid(values, list(SCORES_BY_COUNT), axis=0) / 60
    for row, seed_values in zip(rows, values, strict=True):
        for name, sample in {"overall": seed_values, "overall_area": areas}.items():
            expected = sample.mean(), *stats.ttest_1samp(sample, 0).confidence_interval()
            actual = [float(row[name + suffix]) for suffix in ("", "_low", "_high")]
            assert actual == pytest.approx(expected)
    means = values.mean(axis=1)
    half_point = float(rows[0]["overall_halves_at"])
    assert np.interp(half_point, list(SCORES_BY_COUNT), means) == pytest.approx(means[0] / 2)


def test_half_point_is_the_first_crossing_and_needs_a_score_to_halve(write_result, read_curves):
    curves = {"dips": [0.8, 0.0, 0.8], "holds": [0.8, 0.6, 0.41], "noise": [0.04, 0.0, 0.0]}
    for model, values in curves.items():
        for strength, value in zip([0.0, 0.5, 1.0], values, strict=True):
            options = {} if strength == 1 else {"strength": strength}  # 1 is the id's default.
            write_result(value, model=model, task=OCCLUDED, task_options=options)
    assert read_curves() == {
        f"overall against strength: {OCCLUDED}, quick budget": [
            "model|seeds|0|0.5|1|area|halves at",
            "dips|1|0.80|0.00|0.80|0.40|0.25",
            "holds|1|0.80|0.60|0.41|0.60|> 1",
            "noise|1|0.04|0.00|0.00|0.01|-",
        ]
    }


@pytest.mark.parametrize(
    ("name", "first", "second", "values"),
    [
        ("n_distractors", {}, {"task": "FourRooms-Distract-n60-v0"}, "30|60|area|halves at"),
        ("n_distractors", {}, {"task_options": {"n_distractors": 45}}, "30|45|area|halves at"),
        ("rollout", {}, {"config_changes": {"rollout": 8}}, "3|8"),
        ("batches", {"budget": "quick-500"}, {}, "500|12000"),
        ("policy", {"task_options": {"policy": "expert"}}, {}, "expert|uniform"),
        (
            "n_distractors at evaluation",
            {},
            {"eval_task": "FourRooms-Distract-n60-v0", "eval_task_version": 1},
            "30|60|area|halves at",
        ),
        (
            "wind",
            {"task": "Mine-v0", "task_options": {"wind": 1, "source": "a"}},
            {"task": "Mine-v0", "task_options": {"wind": 2, "source": "b"}},
            "1|2",
        ),
    ],
)
def test_each_kind_of_setting_gives_a_curve(write_result, read_curves, name, first, second, values):
    write_result(0.8, **first)
    write_result(0.6, **second)
    ((title, (heading, row)),) = read_curves().items()
    assert title.startswith(f"overall against {name}: ") and heading == f"model|seeds|{values}"
    assert row.startswith("centered|1|0.80|0.60")


@pytest.mark.parametrize(
    "changes",
    [
        {"protocol_version": 1},
        {"task_version": 2},
        {"budget": "paper"},
        {"budget": "quick-500"},
        {"precision": "bfloat16"},
        {"model_source": "edited"},
        {"config_changes": {"ema": 0.5}},
        {"training": {"loop": "elsewhere"}},
        {"task": "FourRooms-Confounded-n30-v0"},
        {"task_options": {"policy": "expert"}},
        {"task_options": {"dataset_sha256": "ab" * 32}},
        {"eval_task": "FourRooms-Noise-n30-v0"},
    ],
    ids=str,
)
def test_other_differences_prevent_means_and_curves(write_result, read_rows, changes):
    write_result(0.2)
    write_result(0.4, seed=1, **changes)
    options = changes.get("task_options", {}) | {"n_distractors": 0}
    write_result(0.9, **changes | {"task_options": options})
    rows = {row["overall"]: row for row in read_rows()}
    assert rows.keys() == {"0.2", "0.4", "0.9"}
    assert [bool(rows[key]["overall_area"]) for key in sorted(rows)] == [False, True, True]


def test_copies_count_once_and_repeated_seeds_stay_apart(write_result, read_rows):
    for seed, value in [(0, 0.25), (1, 0.75), (0, 0.25)]:
        write_result(value, seed=seed)
    assert [(row["seeds"], row["overall"]) for row in read_rows()] == [("2", "0.5")]
    write_result(1.0, weights_sha256="0" * 64)
    rows = [(row["label"], row["overall"]) for row in read_rows()]
    assert rows == [("centered [run 1]", "0.5"), ("centered [run 2]", "1.0")]


def test_two_cells_at_one_value_are_not_averaged(write_sweep, write_result, read_curves):
    write_sweep()
    write_result(0.0, task="FourRooms-Distract-n0-v0", seed=7)
    ((_, row),) = read_curves().values()
    assert row.startswith("centered|3|0.90 ± ")


def test_edited_environment_is_on_no_curve_with_its_earlier_version(write_result, read_curves):
    for wind, source in [(1, "a"), (2, "b"), (2, "edited")]:
        write_result(task="Mine-v0", task_options={"wind": wind, "source": source})
    assert read_curves() == {}


def test_grid_of_two_settings_has_curves_along_one(write_sweep, write_result, read_curves):
    write_sweep()
    write_sweep(config_changes={"rollout": 1})
    write_result(model="other")
    write_result(0.0, model="blind", config={}, task_options={"n_distractors": 0})
    ((heading, *rows),) = read_curves().values()
    assert heading == "model|seeds|0|10|60|area|halves at"
    assert [row.split("|")[0] for row in rows] == ["centered", "centered (rollout=1)", "blind"]
    curves = read_curves("--setting", "model.rollout")
    title = "overall against rollout: FourRooms-Distract-n30-v0 (n_distractors=0), quick budget"
    assert len(curves) == 3 and curves[title][-1] == "blind|1|0.00|0.00"
    assert read_curves("--no-curves") == {}


def test_figure_draws_each_mean_and_interval(cli, write_sweep, monkeypatch):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda f, *_, **__: figures.append(f))
    write_sweep()
    assert cli("report", "--format", "png").status == 0
    (axes,), values = figures[0].axes, np.array(list(SCORES_BY_COUNT.values()))
    x_by_label = {label.get_text(): label.get_position()[0] for label in axes.get_xticklabels()}
    assert list(x_by_label) == ["0", "10", "60"]
    expected = np.column_stack([list(x_by_label.values()), values.mean(axis=1)])
    assert axes.lines[0].get_xydata() == pytest.approx(expected)
    bounds = np.ravel(stats.ttest_1samp(values, 0, axis=1).confidence_interval())
    heights = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert np.unique(heights) == pytest.approx(np.sort(bounds))


@pytest.mark.parametrize("suffix", ["txt", "csv", "tex", "html", "png", "pdf", "svg"])
def test_only_an_earlier_report_is_replaced(cli, write_result, suffix):
    write_result()
    path = Path(f"new/scores.{suffix}")
    assert cli("report", "--out", path).status == 0
    first_content = path.read_bytes()
    write_result(0.9, model="other")
    assert cli("report", "--out", path).status == 0 and path.read_bytes() != first_content
    if suffix == "png":
        assert Image.open(path).width > 600
    elif suffix == "svg":
        assert ElementTree.parse(path).getroot().tag.endswith("svg")
    elif suffix == "pdf":
        assert first_content.startswith(b"%PDF") and b"/Type3" not in first_content
    path.write_bytes(content := b"%PDF-1.5\nMy paper, which includes " + first_content)
    completed = cli("report", "--out", path)
    assert completed.status == 2 and str(path) in completed.err and path.read_bytes() == content


def test_users_text_stays_text(cli, write_result, read_rows):
    text = "=1+<b>&$\\frac$_%\x1b\u202e"
    for value in (text, "_b"):
        write_result(model=text, task=text, task_options={text: value})
        write_result(model="_a", task=text, task_options={text: value})
    shown = "=1+<b>&$\\frac$_%\\x1b\\u202e"
    row = next(row for row in read_rows("--per-seed") if row[f"task.{shown}"] != "_b")
    assert row["model"] == row["task"] == row[f"task.{shown}"] == f"'{shown}"
    expected = {
        "txt": shown,
        "tex": r"=1+\textless{}b\textgreater{}\&\$\textbackslash{}frac\$\_\%",
        "html": "=1+&lt;b&gt;&amp;$\\frac$_%\\x1b",
        "svg": "<!-- _a -->",  # Matplotlib would omit this label, and fail to parse the other.
    }
    for suffix, escaped in expected.items():
        assert cli("report", "--out", f"a.{suffix}").status == 0
        content = Path(f"a.{suffix}").read_text("utf-8")
        assert escaped in content and not {"\x1b", "\u202e"} & set(content)
        assert suffix == "txt" or "<b>" not in content
    assert not re.search(r"src=|<link|<script|url\(", Path("a.html").read_text("utf-8"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("missing", "no such file"),
        ("empty", "no result file"),
        ("--score overal", "Did you mean 'overall'"),
        ("--score leak", "no result has a value of leak"),
        ("--setting n-distractor", "Did you mean 'task.n_distractors'"),
        ("--format csv --out a.png", "does not match"),
        ("--out a.docx", "needs --format"),
        ("--per-seed", "needs --format csv"),
        ("--format png --no-curves", "at most 24 panels"),
    ],
)
def test_invalid_request_names_its_cause(cli, write_result, arguments, cause):
    Path("empty").mkdir()
    for count in range(25):
        write_result(task_options={"n_distractors": count}, scores={"leak": None})
    completed = cli("report", *arguments.split())
    assert completed.status == 2 and cause in completed.err
    assert {path.name for path in Path().iterdir()} == {"runs", "empty"}


def test_report_does_not_import_torch(python, write_sweep, tmp_path):
    write_sweep()
    code = """
import sys
from adjepa_bench.cli import main
for name in ("a.html", "a.pdf"):
    main(["report", "--out", name])
assert "torch" not in sys.modules
"""
    completed = python(code, cwd=tmp_path)
    assert completed.returncode == 0, completed.stderr


def test_dataframe_has_one_row_for_each_cell(make_result, write_sweep):
    write_sweep()
    results = adjepa_bench.read_results("runs")
    results += [make_result(0.5, config_changes={"rollout": 1}, scores={"mpc": None})]
    frame = adjepa_bench.to_dataframe(iter(results))
    assert frame.groupby("task.n_distractors")["overall"].agg(list).to_dict() == SCORES_BY_COUNT | {
        30: [0.5]
    }
    assert list(frame["model.rollout"]) == [3] * 9 + [1] and list(frame["seed"][:3]) == [0, 1, 2]
    assert list(frame["mpc"].isna()) == [False] * 9 + [True]
    assert [len(adjepa_bench.to_dataframe(x)) for x in ("runs", results[0], [])] == [9, 1, 0]
    with pytest.raises(adjepa_bench.UsageError, match="not dict"):
        adjepa_bench.to_dataframe([{}])


def test_dataframe_without_pandas_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(gym.error.DependencyNotInstalled, match=r'pip install ".\[pandas\]"'):
        adjepa_bench.to_dataframe([])
