from dataclasses import replace

import pytest
import torch

import adjepa_bench
from adjepa_bench.models.registry import find_model
from adjepa_bench.scores.evaluate import evaluate
from tests.examples.datasets import make_dataset


@pytest.fixture(scope="session")
def get_result(shared_cache, examples):
    """Runs a registered model, or `file.py:Class` of the examples. Finished cells are reused."""

    def run(model, task="FourRooms-Distract-n30-v0", planning=False, **config):
        task = adjepa_bench.get_task(task)
        (result,) = adjepa_bench.run(
            f"{examples}/{model}" if ".py:" in model else model,
            task if planning else replace(task, goal=None),
            budget="smoke",
            config=config,
            out=shared_cache / ("scores with planning" if planning else "scores"),
            controls=False,
            threads=1,
        )
        return result

    return run


@pytest.fixture(scope="session")
def score_ranking(examples):
    """Returns `overall` and its parts, for a model object or as `get_result` names one."""

    def score(model, task="FourRooms-Distract-n30-v0", **config):
        if isinstance(model, str):
            model_class = find_model(f"{examples}/{model}" if ".py:" in model else model).load()
            torch.manual_seed(0)
            model = model_class(adjepa_bench.make_spec(task, "smoke"), model_class.Config(**config))
        dataset = make_dataset(task)
        dataset = replace(dataset, task=replace(dataset.task, goal=None))
        return evaluate(model, dataset, torch.device("cpu"), ranking_only=True)

    return score
