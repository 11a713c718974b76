"""Scores of fixed models. If one changes, increment `PROTOCOL_VERSION`, then store the new values.

To store them: `python -m tests.adjepa_bench.scores.test_golden_scores`. It keeps the values of a
protocol version that already has some.
"""

import json
from pathlib import Path

import pytest
import torch

from adjepa_bench import make_spec
from adjepa_bench.protocol import PROTOCOL_VERSION
from adjepa_bench.scores.evaluate import evaluate
from tests.examples.datasets import make_dataset
from tests.examples.exact_models import Exact, LinearSynthetic

GOLDEN_FILE = Path(__file__).with_name(f"golden_scores_protocol_{PROTOCOL_VERSION}.json")
MODELS = {
    "FourRooms-Distract-n30-v0": lambda spec: Exact(
        spec, Exact.Config(inverted=True, action_count=2)
    ),
    "Synthetic-Continuous-dw16-v0": lambda spec: LinearSynthetic(
        spec, LinearSynthetic.Config(step=0.15)
    ),
}


def compute_scores(task):
    model = MODELS[task](make_spec(task, "smoke"))
    return evaluate(model, make_dataset(task), torch.device("cpu")).scores


@pytest.mark.parametrize("task", MODELS)
def test_scores_equal_the_golden_values(task):
    scores = compute_scores(task)
    for name, expected in json.loads(GOLDEN_FILE.read_text())[task].items():
        # Rounding on another CPU can change the outcome of one of the 20 goal episodes.
        tolerance = 0.1 if name.startswith(("mpc", "control")) else 0.005
        assert scores[name] == pytest.approx(expected, abs=tolerance), name


if __name__ == "__main__":
    golden = {
        task: {k: round(v, 4) for k, v in compute_scores(task).items() if isinstance(v, float)}
        for task in MODELS
    }
    with GOLDEN_FILE.open("x") as file:
        file.write(json.dumps(golden, indent=1) + "\n")
