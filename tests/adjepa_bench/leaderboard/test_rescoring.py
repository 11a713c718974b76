"""`verify --rescore`."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from adjepa_bench.leaderboard import rescoring


@pytest.fixture
def rescore(cli, real_runs, examples):
    def run(*arguments, model=f"{examples}/models.py:Tiny"):
        return cli("verify", "--rescore", "--weights", real_runs, "--model", model, *arguments)

    return run


@pytest.fixture
def submit_seeds(cli, real_runs, write_card):
    def submit(*seeds):
        write_card()
        completed = cli("submit", *(next(real_runs.glob(f"*/*/*seed{seed}")) for seed in seeds))
        assert completed.status == 0, completed.err
        return sorted(Path("leaderboards").rglob("*protocol2.result.json"))

    return submit


def read_records():
    (path,) = Path("leaderboards").rglob("rescored.json")
    return json.loads(path.read_text())["results"]


def test_parallel_rescoring_confirms_results_and_an_edit_revokes_it(
    cli, rescore, submit_seeds, edit_result, read_board_rows
):
    kept_path, path = submit_seeds(0, 1)
    completed = rescore("--jobs", 2)
    assert completed.status == 0 and read_board_rows()[0]["status"] == "verified", completed.err
    records = read_records()
    assert len(records) == 2 and len({record["fresh_seed"] for record in records.values()}) == 1

    content = json.loads(path.read_text())
    sight, (factor, factor_scores) = content["scores"]["sight"], content["factor_scores"].popitem()
    edit_result(
        path,
        scores={
            "sight": sight - 0.01,
            "overall": max(sight - 0.01, 0) * content["scores"]["effect"],
        },
        factor_scores={factor: factor_scores | {"effect": factor_scores["effect"] - 0.01}},
    )
    assert cli("verify").status == 0 and read_board_rows()[0]["status"] == "self-reported"
    completed = rescore("--skip-verified")
    assert completed.status == 1
    assert f"{path.name}: scores.sight: the file has" in completed.err
    assert f"{path.name}: factor_scores.{factor}.effect: the file has" in completed.err
    assert read_records() == {kept_path.name: records[kept_path.name]}


def test_protocol_1_results_are_skipped_and_keep_their_records(
    cli, released_entry, rescore, submit_seeds
):
    released_records = read_records()
    completed = cli("verify", "--rescore")  # It needs neither their weights nor their code.
    assert completed.status == 0 and "Skipped: 2 protocol 1 results" in completed.out

    (path,) = submit_seeds(0)
    content = json.loads(path.read_text())
    del content["scores"]["spread"]  # as in a result that is older than that score
    path.write_text(json.dumps(content))
    completed = rescore()
    assert completed.status == 0 and "and verified: 1 result\n" in completed.out, completed.err
    records = read_records()
    assert records.pop(path.name) and records == released_records


def test_result_is_refuted_only_if_every_fresh_seed_drops(rescore, submit_seeds, monkeypatch):
    evaluate, evaluations, fresh_seeds = rescoring.evaluate, [], []
    drops = iter([0.11, 0.11, 0.09, 0.11, 0.11, 0.11])

    def evaluate_with_drop(model, dataset, device, ranking_only=False):
        if not evaluations:
            evaluations.append(evaluate(model, dataset, device))
        if not ranking_only:
            return evaluations[0]
        fresh_seeds.append(dataset.seed)
        overall = evaluations[0].scores["overall"] - next(drops)
        return replace(evaluations[0], scores={"overall": overall})

    monkeypatch.setattr(rescoring, "evaluate", evaluate_with_drop)
    (path,) = submit_seeds(0)
    assert rescore().status == 0 and read_records()[path.name]["fresh_seed"] == fresh_seeds[2]
    completed = rescore()
    assert completed.status == 1 and "scores.overall: falls" in completed.err
    assert len(set(fresh_seeds)) == 6 and read_records() == {}


@pytest.mark.parametrize(
    ("field", "has_pixels", "limit"),
    [
        ("scores.sight", False, 0.02),
        ("factor_scores.wrist.effect", False, 0.02),
        ("scores.mpc", False, 0.15),
        ("scores.overall", True, 0.05),
        ("scores.effect", True, 0.05),
        ("scores.steering", True, 0.15),
        ("factor_scores.wrist.effect", True, 0.15),
    ],
)
def test_other_machine_may_differ_by_documented_limit(field, has_pixels, limit):
    def is_refuted(difference):
        stored, measured = {field: 0.5}, {field: 0.5 + difference}
        return any(rescoring.compare_scores(stored, measured, False, has_pixels))

    assert is_refuted(1.1 * limit) and not is_refuted(0.9 * limit)


def test_model_that_reads_other_batch_rows_is_refuted(rescore, submit_seeds, examples):
    submit_seeds(0)
    source = (examples / "models.py").read_text("utf-8")
    Path("edited.py").write_text(f"""{source}

class Edited(Tiny):
    def encode(self, obs, actions):
        return super().encode(obs, actions) + super().encode(obs, actions).mean(0)
""")
    completed = rescore(model="edited.py:Edited")
    assert completed.status == 1 and "batch" in completed.err and read_records() == {}


def test_missing_inputs_are_usage_errors(cli, rescore, submit_seeds, real_runs):
    submit_seeds(0)
    Path("runs").mkdir()
    for completed, cause in [
        (cli("verify", "--rescore", "--weights", real_runs), "--model"),
        (cli("verify", "--rescore", "--model", "centered"), "no file in runs has this hash"),
        (cli("verify", "--jobs", 2), "need --rescore"),
        (rescore("--jobs", 0), "jobs must be at least 1"),
    ]:
        assert completed.status == 2 and cause in completed.err
    assert not list(Path().rglob("rescored.json"))
