"""The studies' catalog, records, verdicts and page."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

import adjepa_bench
from adjepa_bench.leaderboard.protocols import RULES_BY_PROTOCOL
from adjepa_bench.models.config import build_config
from adjepa_bench.models.registry import find_model
from adjepa_bench.results.score_specs import SCORE_SPECS
from adjepa_bench.studies.catalog import STUDIES, list_required_scores
from adjepa_bench.studies.design import Arm, Study, claim_at_most, claim_within_tolerance
from adjepa_bench.studies.page import render_page
from adjepa_bench.studies.records import StudyRecords
from adjepa_bench.studies.running import find_missing_cells
from adjepa_bench.studies.verdicts import evaluate_claim
from adjepa_bench.tasks.registry import TASKS

TASK = "Synthetic-Linear-dw2-v0"
GRID = "FourRooms-Distract-n30-v0"
SMOKE = ("--budget", "smoke", "--jobs", 1)


@pytest.fixture
def add_study(monkeypatch):
    def add(*claims):
        monkeypatch.setitem(STUDIES, "toy", lambda full: Study("Toy", "Settings.", list(claims)))

    return add


@pytest.fixture
def read_released_result(repository):
    def read(model, seed=0):
        path = repository / f"leaderboards/entries/{model}/{GRID}-quick-seed{seed}.result.json"
        return adjepa_bench.read_results(path)[0]

    return read


def list_arms(study, budget):
    return [measure.arm for measure, _ in study.list_requirements(budget)]


def test_reproduce_runs_each_cell_once_and_keeps_outdated_records(cli, add_study, monkeypatch):
    sizes = {"test_episodes": 10, "decoder_episodes": 5, "decoder_steps": 10, "episode_steps": 20}
    budget = replace(TASKS[TASK].get_budget("smoke"), frames=64, batches=10, **sizes)
    budgets = TASKS[TASK].budgets | {"smoke": budget}
    monkeypatch.setitem(TASKS, TASK, replace(TASKS[TASK], goal=None, budgets=budgets))
    arm = Arm("noncentered", TASK, {"rollout": 1}, precision="float32")
    add_study(claim_within_tolerance(arm, "reject", 0.9), claim_at_most(arm, "leak", 0.1, ""))
    assert "| not run |" in cli("reproduce", "toy", *SMOKE, "--no-train").out
    first = cli("reproduce", "toy", *SMOKE)
    assert first.status == 0 and first.err.count("done:") == 3, first.err
    values = [result.scores["reject"] for result in adjepa_bench.read_results("runs")]
    row = f"| {sum(values) / 3:.3f} ({min(values):.3f} to {max(values):.3f}) | 3 | float32 |"
    assert row in first.out and row in Path("studies/smoke.md").read_text("utf-8")
    assert Path("studies/toy-smoke.png").read_bytes().startswith(b"\x89PNG")

    second = cli("reproduce", "toy", *SMOKE, "--out", "second")
    assert second.out == first.out and "done:" not in second.err

    path = next(Path("studies/results").glob("*result.json"))
    outdated = json.dumps(json.loads(path.read_text()) | {"model_source": "older"})
    path.write_text(outdated)
    third = cli("reproduce", "toy", *SMOKE, "--out", "third")
    assert third.out == first.out and third.err.count("done:") == 1
    (moved,) = Path("studies/results/.superseded").glob(f"*/{path.name}")
    assert moved.read_text() == outdated and str(moved.parent) in third.err


@pytest.mark.parametrize("name", ["smoke.md", "freeway-smoke.png"])
def test_reproduce_refuses_to_replace_a_users_file(cli, name):
    Path(name).write_text("mine")
    completed = cli("reproduce", "predictability", *SMOKE, "--record", ".")
    assert completed.status == 2 and name in completed.err
    assert Path(name).read_text() == "mine" and not Path("runs").exists()


def test_unknown_study_gets_a_suggestion_and_help_lists_all_studies(cli):
    completed = cli("reproduce", "freway")
    assert completed.status == 2 and "freeway" in completed.err
    letters = re.sub(r"[^a-z-]", "", cli("reproduce", "--help").out)
    assert [name for name in STUDIES if name not in letters] == []


@pytest.mark.parametrize(
    ("model", "score", "changes", "is_valid"),
    [
        ("residual", "recover", {}, True),
        ("residual", "leak", {}, True),
        ("residual", "separation", {}, True),
        ("residual", "mpc", {}, False),
        ("residual", "mpc_random", {}, False),
        ("residual", "overall", {}, False),
        ("residual", "steering_centered", {}, False),
        ("residual", "recover_k16", {}, False),  # an extra that the record lacks
        ("residual", "recover", {"model_source": "older"}, False),
        ("residual", "recover", {"data_fingerprint": "of another task version"}, False),
        ("residual", "mpc", {"protocol_version": 2}, True),
        ("standard", "recover", {}, False),
        ("standard", "reject", {}, False),
        ("standard", "recover_centered", {}, True),
        ("standard", "recover", {"protocol_version": 2}, True),
    ],
)
def test_protocol_1_record_is_valid_only_for_unchanged_measures(
    tmp_path, add_study, read_released_result, model, score, changes, is_valid
):
    arm, records = Arm(model, GRID), StudyRecords(tmp_path, "quick")
    result = read_released_result(model).model_copy(update=changes)
    records.write(arm, result, {})
    add_study(claim := claim_at_most(arm, score, 0.5, ""))
    assert evaluate_claim(claim, records).values == [result.scores.get(score)] * is_valid
    assert ((arm, 0) in find_missing_cells(["toy"], records)) != is_valid


def test_paired_claim_requires_only_the_shared_seeds(tmp_path, add_study):
    one_seed, three_seeds = Arm("gated", GRID), Arm("centered", GRID)
    add_study(claim_at_most(one_seed, "mpc", 0.1, "").subtract(three_seeds))
    missing_cells = find_missing_cells(["toy"], StudyRecords(tmp_path, "quick"))
    assert missing_cells == [(one_seed, 0), (three_seeds, 0)]


def test_verdicts_follow_the_rule_and_are_provisional_without_every_seed(
    tmp_path, read_released_result
):
    records = StudyRecords(tmp_path, "quick")
    arm, other_arm = Arm("centered", GRID), Arm("noncentered", GRID)

    def write_records(arm, *values):
        result = read_released_result(arm.model)
        for seed, value in enumerate(values):
            scores = result.scores | {"recover": value}
            fingerprint = read_released_result("blind", seed).data_fingerprint
            changes = {"seed": seed, "scores": scores, "data_fingerprint": fingerprint}
            records.write(arm, result.model_copy(update=changes), {})

    def claim_recover(*bounds):
        return claim_within_tolerance(arm, "recover", *bounds)

    write_records(arm, 0.5, 0.6)
    assert evaluate_claim(claim_recover(0.55), records).verdict == "provisionally reproduced"
    assert evaluate_claim(claim_recover(0.7), records).verdict == "provisionally not reproduced"
    write_records(arm, 0.5, 0.6, 1.0)  # a mean of 0.7
    write_records(other_arm, 0.4, 0.4, 0.4)
    write_records(arm.get_action_only_arm(), 0.8)
    for claim, verdict in [
        (claim_recover(0.61), "reproduced"),
        (claim_recover(0.59), "not reproduced"),
        (claim_recover(0.61).as_retry(), "reproduced on a retry"),
        (claim_recover(0.59).as_retry(), "not reproduced on a retry"),
        (claim_recover(0.81, 0.9), "not reproduced"),
        (claim_at_most(arm, "recover", 0.31, "").subtract(other_arm), "reproduced"),
        (claim_at_most(arm, "recover", 0.29, "").subtract(other_arm), "not reproduced"),
    ]:
        assert evaluate_claim(claim, records).verdict == verdict
    assert evaluate_claim(claim_recover(0.7), records).floor == pytest.approx(0.8)


@pytest.mark.parametrize("name", STUDIES)
def test_every_arm_can_be_built_and_every_score_exists(name):
    extras = {"recover_k2", "recover_k16", "recover_k32", "recover_stochastic"}
    custom_tasks = {}
    for budget in ("quick", "paper"):
        for measure, _ in STUDIES[name](budget == "paper").list_requirements(budget):
            assert measure.score in {*SCORE_SPECS, *extras, "loss_picks_collapsed"}
            build_config(find_model(measure.arm.model).load(), measure.arm.config)
            task = measure.arm.make_task()
            if measure.arm.env_kwargs:
                custom_tasks[repr([task.id, task.env_kwargs])] = task
    for task in custom_tasks.values():
        task.make_env("test").close()


def test_extras_are_requested_for_exactly_the_arms_whose_claims_read_them():
    def list_extras(*arguments):
        return list_required_scores(Arm(*arguments)) - SCORE_SPECS.keys()

    reacher, cheetah = "DMC-ReacherEasy-Occluded-v0", "DMC-CheetahRun-Video-v0"
    proposal_probes = {"recover_k2", "recover_k16", "recover_k32"}
    assert list_extras("centered", reacher, {"rollout": 1}) == proposal_probes
    assert list_extras("centered", reacher) == proposal_probes
    assert list_extras("noncentered", reacher) == set()
    assert list_extras("tia", cheetah) == {"recover_stochastic"}
    assert list_extras("tia", cheetah, {"centered": True}) == set()


def test_probe_studies_use_the_papers_settings():
    for name in ("gridworld-probes", "sampled-centering", "occluded-dmc", "freeway"):
        arms = [a for a in list_arms(STUDIES[name](True), "paper") if a.model != "action-only"]
        assert arms and all(arm.config["rollout"] == 1 for arm in arms)
    for name, batches in (("gridworld-probes", 60_000), ("gridworld-control", 100_000)):
        arms = [a for a in list_arms(STUDIES[name](True), "paper") if a.model != "action-only"]
        assert {arm.make_task().get_budget("paper").batches for arm in arms} == {batches}
    config = {"rollout": 1, "latent_dim": 256}
    retry = Arm("centered", "Freeway-RAM-fs4-v0", config, {"stock_traffic": True}, "float32")
    assert retry in list_arms(STUDIES["freeway"](False), "quick")


def test_record_with_another_batch_count_is_outdated(tmp_path, read_released_result):
    records, arm = StudyRecords(tmp_path, "paper"), Arm("centered", GRID)
    fingerprint = RULES_BY_PROTOCOL[1].get_cell_spec(GRID, "paper", 0).data_fingerprint
    result = read_released_result("centered").model_copy(update={"data_fingerprint": fingerprint})
    records.write(arm, result, {})
    assert records.read(arm, 0) and not records.read(replace(arm, paper_batches=60_000), 0)


def test_committed_page_follows_from_the_committed_records(repository):
    directory = repository / "docs" / "studies"
    page = render_page(StudyRecords(directory, "quick"))
    assert (directory / "quick.md").read_text("utf-8") == page
