from dataclasses import replace

from adjepa_bench import get_task
from adjepa_bench.data.dataset import Dataset
from adjepa_bench.tasks.inspection import inspect_environment


def make_dataset(task_id, budget="smoke", seed=0, **budget_changes):
    task = get_task(task_id)
    budget = replace(task.get_budget(budget), **budget_changes)
    return Dataset(task, inspect_environment(task), budget, seed)
