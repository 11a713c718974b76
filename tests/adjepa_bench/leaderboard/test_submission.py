"""`submit` packs the results of the given file, and protects existing entries."""

from pathlib import Path

import pytest

import adjepa_bench
from adjepa_bench.results.names import claim_model_name


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*.json")}


def test_model_path_selects_the_results_of_that_file(cli, write_card, real_runs):
    result = adjepa_bench.read_results(real_runs)[0]
    Path("runs").mkdir()
    for version in (1, 2):
        (path := Path(f"v{version}/model.py").resolve()).parent.mkdir()
        path.touch()
        name = claim_model_name(Path("runs"), "model.py:Model", path)
        (directory := Path("runs", str(version), "task", "seed")).mkdir(parents=True)
        changed = result.model_copy(update={"model": name, "latent_size": version})
        (directory / "result.json").write_text(changed.to_json())
    for version in (1, 2):
        write_card(name=f"v{version}")
        assert cli("submit", "runs", "--model", f"v{version}/model.py:Model").status == 0
        (packed,) = adjepa_bench.read_results(f"leaderboards/entries/v{version}")
        assert packed.latent_size == version


@pytest.mark.parametrize(
    ("card", "flags", "cause"),
    [
        ({"authors": ["B"]}, ["--replace"], "belongs to other authors"),
        ({"source_revision": "other"}, [], "source_revision is 'abc123', not 'other'"),
    ],
)
def test_existing_entry_is_not_taken_over(cli, submit_results, write_card, card, flags, cause):
    submit_results("mine", [0.5, 0.5])
    expected = read_files("leaderboards")
    write_card(name="mine", **card)
    completed = cli("submit", "runs/mine/0", *flags)
    assert completed.status == 2 and cause in completed.err
    assert read_files("leaderboards") == expected


def test_seeds_of_two_precisions_are_refused(cli, write_card, write_results, edit_result):
    write_card()
    directory = write_results("mine", [0.5, 0.5])
    for seed, precision in enumerate(["float32", "bfloat16"]):
        edit_result(directory / str(seed) / "result.json", hardware={"precision": precision})
    completed = cli("submit", directory)
    assert completed.status == 2 and "--precision" in completed.err


def test_only_the_newest_protocol_is_packed(cli, write_card, write_results, edit_result):
    write_card(name="mine")
    directory = write_results("mine", [0.5, 0.5])
    edit_result(directory / "1" / "result.json", protocol_version=1)
    assert cli("submit", directory).status == 0
    packed = adjepa_bench.read_results("leaderboards/entries/mine")
    assert [(result.seed, result.protocol_version) for result in packed] == [(0, 2)]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"budget": "smoke-7"}, "--batches"),
        ({"task_options": {"nuisance_dim": 4}}, "task_options"),
        ({"eval_task": "Synthetic-Linear-dw4-v0"}, "eval_task"),
    ],
)
def test_nonstandard_result_stays_off_the_boards(
    cli, write_card, write_results, edit_result, changes, cause
):
    write_card(name="mine")
    directory = write_results("mine", [0.5, 0.5])
    edit_result(directory / "1" / "result.json", **changes)
    completed = cli("submit", directory / "1")
    assert completed.status == 2 and cause in completed.err
    assert cli("submit", directory).status == 0
    assert [result.seed for result in adjepa_bench.read_results("leaderboards/entries")] == [0]
