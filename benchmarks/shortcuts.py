"""Score models that learn no dynamics at the `quick` budget, and write one CSV row for each cell.

    python -m benchmarks.shortcuts [--task ID ...] [--seed N ...] [--model NAME ...] [--jobs N]

The models are the controls and tests/examples/null_models.py. Only ranking scores are computed.
"""

import argparse
import csv
import itertools
import sys
from dataclasses import replace

import torch
from joblib import Parallel, delayed

import adjepa_bench
from adjepa_bench.models.registry import find_model
from adjepa_bench.protocol import DEFAULT_CONTROLS
from adjepa_bench.results.score_specs import CONTROL_TERMS, Missing
from adjepa_bench.runner.compute import Compute
from adjepa_bench.scores.evaluate import evaluate
from tests.examples import null_models
from tests.examples.datasets import make_dataset

MODELS = {name: find_model(name).load() for name in DEFAULT_CONTROLS} | {
    name: value
    for name, value in vars(null_models).items()
    if isinstance(value, type) and null_models.NullModel in value.__mro__[1:]
}
PLANNING_SCORES = dict.fromkeys(
    name for item in CONTROL_TERMS.items() for name in (item[0], *item[1])
)
SCORES = ("overall", "sight", "effect_1", "effect_4", "effect_16", *PLANNING_SCORES)


def score_cell(task_id, seed, model_name, planning):
    dataset = make_dataset(task_id, "quick", seed)
    if not planning:
        dataset = replace(dataset, task=replace(dataset.task, goal=None))
    with Compute("cpu").apply_settings():
        torch.manual_seed(seed)
        model = MODELS[model_name](adjepa_bench.make_spec(task_id))
        scores = evaluate(model, dataset, torch.device("cpu"), ranking_only=True).scores
    values = ("" if isinstance(scores[n], Missing) else f"{scores[n]:z.3f}" for n in SCORES)
    return [task_id, seed, model_name, *values]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", nargs="+", default=adjepa_bench.list_tasks("core"))
    parser.add_argument("--seed", nargs="+", type=int, default=[0])
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--planning", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    cells = itertools.product(arguments.task, arguments.seed, arguments.model, [arguments.planning])
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["task", "seed", "model", *SCORES])
    for row in Parallel(arguments.jobs, return_as="generator")(
        delayed(score_cell)(*c) for c in cells
    ):
        writer.writerow(row)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
