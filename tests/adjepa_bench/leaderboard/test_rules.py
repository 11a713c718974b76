"""`verify` without `--rescore`, under both protocols."""

import json
from pathlib import Path

import pytest

import adjepa_bench


@pytest.fixture
def result_path(cli, submit_results):
    submit_results("a", [0.5, 0.5])
    (path,) = Path("leaderboards").rglob("*seed0*result.json")
    assert cli("verify").status == 0
    return path


def assert_refused(cli, cause, path=None):
    for command in ("verify", "leaderboard"):
        completed = cli(command)
        assert completed.status and cause in completed.err, completed.err
        assert path is None or path.name in completed.err


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda text: text[:200], "not valid JSON"),
        (lambda text: "", "not valid JSON"),
        (lambda text: "[" * 100_000, "not valid JSON"),
        (lambda text: "[]", "valid dictionary"),
        (lambda text: text + " " * 2**20, "limit of 1 MiB"),
        (lambda text: text.replace('"seed"', '"seed": 1, "seed"'), "'seed' appears twice"),
        (lambda text: text.replace('"excess"', '"other"'), "scores.other: protocol 2 has no such"),
    ],
)
def test_corrupt_result_file_is_refused(cli, result_path, corrupt, cause):
    result_path.write_text(corrupt(result_path.read_text()))
    assert_refused(cli, cause, result_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"scores": {"effect": float("nan")}}, "scores.effect: Input should be a finite number"),
        ({"scores": {"effect": "0.5"}}, "scores.effect: Input should be a valid number"),
        ({"scores": {"recover": None}}, "scores.recover must have either a value"),
        ({"scores": {"overall": 0.9}}, "overall is 0.9; expected max(effect, 0) * max(sight, 0) ="),
        ({"scores": {"effect": 0.9, "overall": 0.9}}, "scores.effect is 0.9; expected mean("),
        ({"scores": {"control": 7.0}}, "scores.control is 7.0; expected"),
        ({"scores": {"control_latent": 7.0}}, "scores.control_latent is 7.0; expected"),
        ({"scores": {"effect_16": None}, "reasons": {"effect_16": "x"}}, "effect_16: has no value"),
        ({"scores": {"recover": 1.5}}, "scores.recover: 1.5 is outside"),
        ({"scores": {"steering": -1.5}}, "scores.steering: -1.5 is outside"),
        ({"factor_scores": {"x": {"sight": 1.5, "effect": 0.0}}}, "factor_scores.x.sight: 1.5"),
        ({"schema_version": 99}, "newer"),
        ({"protocol_version": 7}, "protocol_version: 7 is not"),
        ({"seed": 9}, "seed: the boards use seeds (0, 1, 2), not 9"),
        ({"seed": 1}, "duplicate"),
        ({"data_fingerprint": "0"}, "data_fingerprint: expected"),
        ({"budget": "quick"}, "data_fingerprint: expected"),
        ({"task": "../../x"}, "task: '../../x' is not a built-in task"),
        ({"task_options": {"goal": 1}}, "task_options: {'goal': 1} is not"),
        ({"task_version": 99}, "task_version: expected"),
        ({"training": {"batches": 21}}, "training.batches: 21 exceeds"),
        ({"uses_reward": True}, "uses_reward: the model uses reward"),
        ({"weights_sha256": "0" * 64}, "weights_sha256: does not match"),
    ],
)
def test_invalid_field_is_refused(cli, result_path, edit_result, changes, cause):
    edit_result(result_path, **changes)
    assert_refused(cli, cause, result_path)


def test_seeds_of_one_task_must_share_code_and_precision(cli, result_path, edit_result):
    precision = adjepa_bench.read_results(result_path)[0].hardware.precision
    (other_precision,) = {"float32", "bfloat16"} - {precision}
    edit_result(result_path, hardware={"precision": other_precision})
    assert_refused(cli, "hardware.precision: ")
    edit_result(result_path, hardware={"precision": precision}, model_source="edited")
    assert_refused(cli, "model_source: ")


def test_released_entry_stays_valid_and_verified(cli, released_entry, read_board_rows):
    assert cli("verify").status == 0
    rows = [(row["model"], row["protocol"], row["status"]) for row in read_board_rows("protocol-1")]
    assert sorted(rows) == [("Modèle", "1", "verified"), ("Modèle (frozen)", "1", "verified")]
    assert read_board_rows() == []


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"scores": {"overall": 0.99}}, "scores.overall is 0.99; expected"),
        ({"scores": {"control": 7.0}}, "scores.control is 7.0; expected"),
        ({"scores": {"mpc": -0.5}}, "scores.mpc: -0.5 is outside"),
        ({"budget": "quick"}, "data_fingerprint: expected"),
        ({"training": {"batches": 21}}, "training.batches: 21 exceeds"),
        ({"protocol_version": 2}, "scores.sight_executed: has no value"),
    ],
)
def test_protocol_1_rules_still_apply(cli, released_entry, edit_result, changes, cause):
    (path,) = released_entry.glob("*seed0.result.json")
    edit_result(path, **changes)
    assert_refused(cli, cause, path)


def test_protocol_1_requires_all_of_its_scores(cli, released_entry):
    (path,) = released_entry.glob("*seed0.result.json")
    content = json.loads(path.read_text())
    del content["scores"]["excess"]
    path.write_text(json.dumps(content))
    assert_refused(cli, "scores.excess is missing", path)


def test_verify_reads_each_named_entry_once(cli, submit_results):
    for model in ("a", "b", "c"):
        submit_results(model, [0.5])
    first, second, _ = sorted(Path("leaderboards/entries").iterdir())
    assert cli("verify", first).out == "Valid: 1 result in 1 entry\n"
    assert cli("verify", first, second, first.absolute()).out == "Valid: 2 results in 2 entries\n"


def test_committed_leaderboards_are_valid_and_current(cli, repository):
    for arguments in (["verify"], ["leaderboard", "--check"]):
        completed = cli(*arguments, repository / "leaderboards")
        assert completed.status == 0, completed.err
