import json
from dataclasses import replace

from adjepa_bench import get_task
from adjepa_bench.data.dataset import Dataset
from adjepa_bench.tasks.fingerprint import compute_fingerprint
from adjepa_bench.tasks.inspection import inspect_environment


def test_fingerprints_equal_those_of_committed_results(repository):
    expected = {}
    for path in (repository / "leaderboards").rglob("*.result.json"):
        result = json.loads(path.read_bytes())
        if get_task(result["task"]).version == result.get("task_version", 1):
            key = (result["task"], result["budget"], result["seed"])
            expected.setdefault(key, set()).add(result["data_fingerprint"])
    assert len(expected) >= 18
    for (task_id, budget, seed), fingerprints in expected.items():
        task = get_task(task_id)
        space = task.action_space or inspect_environment(task).action_space
        options, budget = task.standard_options, task.get_budget(budget)
        assert {compute_fingerprint(task, options, space, budget, seed)} == fingerprints


def test_version_changes_the_fingerprint_and_the_cache_entry():
    task = get_task("Synthetic-Linear-dw2-v0")
    dataset = Dataset(task, inspect_environment(task), task.get_budget("smoke"), 0)
    dataset.get_split("validation")
    stages = []

    def reopen(task):
        reopened = replace(dataset, task=task, report=lambda stage, *_: stages.append(stage))
        reopened.get_split("validation")
        return reopened.fingerprint

    assert reopen(task) == dataset.fingerprint and not stages
    assert reopen(replace(task, version=task.version + 1)) != dataset.fingerprint and stages
