"""Record the golden trajectory of each built-in task whose version has none.

Run `python -m adjepa_bench.tasks.record_golden` after adding a task or incrementing its version.
"""

import json
from contextlib import closing

from adjepa_bench.tasks.base import Task
from adjepa_bench.tasks.contract import check_contract, record_rollout
from adjepa_bench.tasks.factors import get_factor_periods
from adjepa_bench.tasks.golden import (
    compute_golden_trajectory,
    get_golden_path,
    read_golden_records,
)
from adjepa_bench.tasks.inspection import report_environment_errors
from adjepa_bench.tasks.registry import TASKS
from adjepa_bench.utils.files import write_atomic


def record_missing_trajectories() -> list[str]:
    """Check and record each task whose version has no record. An existing record is never replaced.

    Returns:
        The ids of the recorded tasks.

    Raises:
        UsageError: An environment breaks the contract.
    """
    recorded_ids = []
    for task in TASKS.values():
        assert task.family
        records = read_golden_records(task.family)
        if records.get(task.id, {}).get("version") == task.version:
            continue
        with report_environment_errors(task):
            check_builtin_contract(task)
            trajectory = compute_golden_trajectory(task)
        records[task.id] = {"version": task.version, "trajectory": trajectory}
        lines = [f"{json.dumps(name)}: {json.dumps(record)}" for name, record in records.items()]
        write_atomic(get_golden_path(task.family), "{\n" + ",\n".join(lines) + "\n}\n")
        recorded_ids.append(task.id)
    return recorded_ids


def check_builtin_contract(task: Task) -> None:
    """Raise `ValueError` unless a built-in environment keeps the contract, `foresee` included."""
    with closing(task.make_env("test")) as env:
        rollout, has_foresee = record_rollout(env), env.has_wrapper_attr("foresee")
        periods = get_factor_periods(env, rollout)["controllable"]
    if check_contract(task, rollout, tuple(periods)) != has_foresee:
        raise ValueError("foresee must agree with real steps, and needs counterfactual beside it")


if __name__ == "__main__":
    print("Recorded:", ", ".join(record_missing_trajectories()) or "nothing")
