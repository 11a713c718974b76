"""Ranks, ties and the separation of boards."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import adjepa_bench
from adjepa_bench.leaderboard.protocols import RULES_BY_PROTOCOL
from adjepa_bench.results.statistics import compute_bootstrap_interval

SYNTHETIC, FOUR_ROOMS = "Synthetic-Nonlinear-dw16-v0", "FourRooms-Distract-n30-v0"


@pytest.fixture
def submit_cells(cli, write_card, write_results, edit_result):
    """Submit results relabeled as those of another task and budget."""

    def submit(model, task, budget, overall_values, **changes):
        directory = write_results(model, overall_values)
        for seed in range(len(overall_values)):
            cell = RULES_BY_PROTOCOL[2].get_cell_spec(task, budget, seed)
            fields = {"data_fingerprint": cell.data_fingerprint, "task_version": cell.task_version}
            path = directory / str(seed) / "result.json"
            edit_result(path, task=task, budget=budget, **fields, **changes)
        write_card(name=model)
        completed = cli("submit", directory, "--budget", budget)
        assert completed.status == 0, completed.err

    return submit


def test_bootstrap_interval_matches_scipy():
    values_by_task = np.random.default_rng(0).normal(size=(3, 8))
    expected = stats.bootstrap(
        values_by_task, lambda *v: np.mean(v), vectorized=False, method="percentile", rng=0
    ).confidence_interval
    assert compute_bootstrap_interval(values_by_task) == pytest.approx(tuple(expected), abs=0.03)


def test_ranks_ties_provisional_rows_and_changed_configurations(submit_results, read_board_rows):
    submit_results("best", [0.9, 0.91, 0.92])
    submit_results("second", [0.5, 0.7, 0.6])
    submit_results("tied", [0.65, 0.5, 0.6])
    submit_results("last", [0.1, 0.1, 0.1])
    submit_results("partial", [0.99, 0.99])
    submit_results("supervised", [0.95, 0.95, 0.95])
    submit_results("best", [0.3], config_changes={"width": 3})
    rows = read_board_rows()
    assert [(row["model"], row["standing"], row["tied"]) for row in rows] == [
        ("best", "1", "False"),
        ("second", "2", "True"),
        ("tied", "2", "True"),
        ("last", "4", "False"),
        ("partial", "provisional", "False"),
        ("best (width=3)", "provisional", "False"),
        ("supervised", "control", "False"),
    ]
    assert (rows[0]["overall"], rows[0]["status"]) == ("0.9100", "self-reported")


def test_budgets_are_separate_and_partial_suites_are_provisional(submit_cells, read_board_rows):
    submit_cells("mine", SYNTHETIC, "smoke", [0.1, 0.1, 0.1])
    submit_cells("mine", SYNTHETIC, "quick", [0.5])
    assert [(r["budget"], r["scope"], r["standing"], r["seeds"]) for r in read_board_rows()] == [
        ("quick", "core", "provisional", "1"),
        ("quick", SYNTHETIC, "provisional", "1"),
        ("smoke", "core", "provisional", "3"),
        ("smoke", SYNTHETIC, "1", "3"),
    ]


def test_control_is_labeled_provisional_on_a_suite_that_it_lacks(submit_cells, read_board_rows):
    submit_cells("supervised", SYNTHETIC, "smoke", [0.9, 0.9, 0.9])
    assert [(row["scope"], row["standing"], row["notes"]) for row in read_board_rows()] == [
        ("core", "control", "provisional"),
        (SYNTHETIC, "control", ""),
    ]


def test_provisional_rows_sort_by_task_count_first(submit_cells, read_board_rows):
    submit_cells("two-tasks", SYNTHETIC, "smoke", [0.8], hardware={"precision": "float32"})
    submit_cells("two-tasks", FOUR_ROOMS, "smoke", [0.2], hardware={"precision": "bfloat16"})
    submit_cells("one-task", SYNTHETIC, "smoke", [0.7])
    rows = [row for row in read_board_rows() if row["scope"] == "core"]
    assert [(row["model"], row["overall"], row["notes"]) for row in rows] == [
        ("two-tasks", "0.5000", "mixed precision"),
        ("one-task", "0.7000", ""),
    ]


def test_protocols_share_an_entry_but_no_board(released_entry, submit_results, read_board_rows):
    (path,) = released_entry.glob("*seed0.result.json")
    released = json.loads(path.read_text())
    submit_results(released["model"], [0.25] * 3, card={"name": "Modèle"})
    assert json.loads(path.read_text()) == released
    assert len(adjepa_bench.read_results(released_entry)) == 5

    (row,) = read_board_rows()
    assert (row["protocol"], row["overall"], row["status"]) == ("2", "0.2500", "self-reported")
    (row,) = (row for row in read_board_rows("protocol-1") if row["model"] == "Modèle")
    assert (row["protocol"], row["seeds"], row["status"]) == ("1", "1", "verified")
    assert float(row["sight"]) == pytest.approx(released["scores"]["sight"], abs=1e-4)
    for name in ("README.md", "index.html", "leaderboard.tex"):
        archive, current = (Path("leaderboards", d, name) for d in ("protocol-1", ""))
        assert "decoder could learn the dynamics" in archive.read_text("utf-8")
        assert "frozen" not in current.read_text("utf-8")
