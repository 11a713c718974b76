"""The measures that only the studies use."""

from dataclasses import replace

import pytest

import adjepa_bench
from adjepa_baselines.prior_work import state_space
from adjepa_bench.models.registry import find_model
from adjepa_bench.runner.cell import Cell
from adjepa_bench.studies.catalog import HOSTS
from adjepa_bench.studies.extras import STOCHASTIC_SIZE, measure_extras


def run_without_planning(model, task_id, config, output_directory):
    """Return the cell, its directory and its result. No extra needs the slow planning scores."""
    task = adjepa_bench.get_task(task_id)
    sizes = {"test_episodes": 20, "decoder_episodes": 5, "decoder_steps": 10, "episode_steps": 20}
    budget = replace(task.get_budget("smoke"), frames=128, batches=10, **sizes)
    task = replace(task, goal=None, budgets={"smoke": budget})
    options = {"budget": "smoke", "config": config, "out": output_directory, "controls": False}
    (result,) = adjepa_bench.run(model, task, threads=1, **options)
    (directory,) = output_directory.glob(f"{model}*/*/*")
    return Cell(find_model(model), task, "smoke", 0), directory, result


def test_recover_increases_with_proposal_size(tmp_path):
    task_id = "Synthetic-Continuous-dw16-v0"
    cell, directory, _ = run_without_planning("centered", task_id, {"candidates": 4}, tmp_path)
    extras = measure_extras(cell, directory, {"recover_k2"})
    assert extras["recover_k2"] < extras["recover_k4"] < extras["recover_k32"]


@pytest.mark.parametrize(("separation", "expected"), [(0.001, 1), (0.5, 0)])
def test_collapsed_checkpoint_is_detected_from_curve(tmp_path, separation, expected):
    cell = Cell(
        find_model("centered"), adjepa_bench.get_task("Synthetic-Linear-dw2-v0"), "smoke", 0
    )
    curve = f"validation_loss,separation\n0.9,0.5\n0.1,{separation}\n0.2,0.001\n"
    (tmp_path / "curve.csv").write_text(curve)
    assert measure_extras(cell, tmp_path, set()) == {"loss_picks_collapsed": expected}


@pytest.mark.parametrize("host", HOSTS)
def test_stochastic_state_holds_the_whole_trained_in_channel(tmp_path, host):
    task_id = "Synthetic-Linear-dw2-v0"
    cell, directory, result = run_without_planning(host, task_id, {"centered": True}, tmp_path)
    extras = measure_extras(cell, directory, {"recover_stochastic"})
    assert STOCHASTIC_SIZE == state_space.STOCHASTIC_DIM
    assert extras["recover_stochastic"] == pytest.approx(result.scores["recover"], abs=1e-4)
