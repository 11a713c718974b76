"""`compare` pairs only like results, and schema 1 files are read without loss."""

import json
from pathlib import Path

import pytest

import adjepa_bench
from adjepa_bench import UsageError

RELEASED_RUNS = Path(__file__).parents[1] / "runner" / "protocol_1" / "runs"
RELEASED_FILE = min(RELEASED_RUNS.rglob("result.json"))


@pytest.fixture
def write_result(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(model, seed, overall, task="T", precision="float32", **changes):
        content = json.loads(RELEASED_FILE.read_text())
        content["hardware"]["precision"] = precision
        content |= {"schema_version": 2, "protocol_version": 2, "model": model, "seed": seed}
        content |= {"task": task, "data_fingerprint": f"{task}{seed}", "reasons": {}}
        content |= {"scores": {"overall": overall}} | changes
        path = Path("runs", f"{model}-{task}-{seed}-{content['protocol_version']}.result.json")
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(content))

    return write


def compare_overall():
    rows = adjepa_bench.compare("a", "b", scores=("overall",))
    return [(row.seeds, row.difference, row.note) for row in rows]


def test_schema_1_result_dumps_its_own_text():
    (result,) = adjepa_bench.read_results(RELEASED_FILE)
    assert result.to_json() == RELEASED_FILE.read_text()
    assert json.loads(result.model_dump_json()) == json.loads(RELEASED_FILE.read_text())


def test_schema_1_result_cannot_hold_newer_fields(write_result):
    write_result("a", 0, 0.5, schema_version=1, model_version=1)
    with pytest.raises(UsageError, match="model_version is not a field of schema_version 1"):
        adjepa_bench.read_results("runs")


def test_precisions_get_separate_rows(write_result):
    for seed, precision in enumerate(["float32", "bfloat16", "float32"]):
        write_result("a", seed, seed / 2, precision=precision)
        write_result("b", seed, 0.25)
    assert compare_overall() == [
        ((0, 2), 0.25, "A float32, B float32"),
        ((1,), 0.25, "A bfloat16, B float32"),
    ]


@pytest.mark.parametrize("changes", [{"protocol_version": 1}, {"task_version": 2}])
def test_protocols_and_task_versions_are_never_paired(write_result, changes):
    write_result("a", 0, 0.5)
    write_result("b", 0, 0.25, **changes)
    with pytest.raises(UsageError, match="nothing can be paired"):
        compare_overall()


def test_older_protocol_gets_a_labeled_row(write_result):
    for protocol in (1, 2):
        write_result("a", 0, protocol / 2, protocol_version=protocol)
        write_result("b", 0, 0.25, protocol_version=protocol)
    assert compare_overall() == [((0,), 0.25, "protocol 1"), ((0,), 0.75, "")]


def test_code_that_differs_between_tasks_is_refused(write_result):
    for task in "ST":
        write_result("a", 0, 0.5, task, model_source=task)
        write_result("b", 0, 0.25, task)
    with pytest.raises(UsageError, match=r"model_source: a's .* different versions"):
        compare_overall()


@pytest.mark.parametrize(("loss", "is_refused"), [(1.00001, False), (1.01, True)])
def test_behavior_is_compared_with_its_tolerance(write_result, loss, is_refused):
    for seed, value in enumerate([1.0, loss]):
        behavior = {"structure": "s", "outputs": {"loss": value}, "tolerance": 1e-4}
        write_result("a", seed, 0.5, model_behavior=behavior)
        write_result("b", seed, 0.25)
    if is_refused:
        with pytest.raises(UsageError, match="model_behavior"):
            compare_overall()
    else:
        assert compare_overall() == [((0, 1), 0.25, "")]
