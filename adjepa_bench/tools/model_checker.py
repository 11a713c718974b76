"""Test a model against the interface in seconds, and give advice on each failure."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from adjepa_bench.data.sampler import TrainingData
from adjepa_bench.errors import ModelError
from adjepa_bench.models.capture import check_capture
from adjepa_bench.models.config import build_config
from adjepa_bench.models.registry import find_model
from adjepa_bench.models.run import Run
from adjepa_bench.models.weights import pack
from adjepa_bench.runner.cell import Cell, check_context, fit, load_weights
from adjepa_bench.runner.compute import Compute
from adjepa_bench.runner.plan import as_list
from adjepa_bench.runner.workers import Failure, call_catching_errors
from adjepa_bench.scores import contract
from adjepa_bench.scores.evaluator import ModelEvaluator
from adjepa_bench.scores.supervised import Supervised
from adjepa_bench.scores.transitions import TransitionIndex
from adjepa_bench.tasks.inspection import inspect_environment
from adjepa_bench.tasks.registry import get_task

# Between them: both kinds of action, uint8 and float observations, and no simulator.
DEFAULT_TASKS = ("FourRooms-Distract-n30-v0", "Synthetic-Continuous-dw16-v0")
DEFAULT_PIXEL_TASKS = ("Freeway-RAM-fs4-v0", "DMC-CheetahRun-Clean-v0")

_ADVICE = contract.ADVICE | {
    "builds": (
        "__init__(self, spec, config=None) must call super().__init__(spec, config). Size the "
        "networks from spec.observation_space and spec.action_dim; spec.discrete gives the kind."
    ),
    "trains": "loss returns a finite scalar, or a dict of them, for the batches of the budget.",
    "capture": "Keep the step's state in tensors on the device, or set capturable = False.",
    "latent space": (
        "predict must return the next state as encode would give it, not a change and not a "
        "projection. If encode ends in a normalization, end predict in the same one."
    ),
}
_IMPORT_ADVICE = "Install the missing module in this environment."
_DEFAULT_TASK_ADVICE = (
    " This default task has vector observations. If the model takes only images, set "
    "requires_pixels = True. If it takes only one kind of action, pass a task that fits it, such "
    "as --task DMC-CheetahRun-Occluded-v0."
)
# After one of these fails, the later checks would fail for the same cause.
_FATAL_CHECKS = ("builds", "shapes", "determinism", "single row", "trains")
_ROW_COUNT = 32
_ROLLOUT_STEPS = 5


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check on one task.

    Attributes:
        task: The task's id.
        check: The check's name.
        problem: What failed, or None if the check passed.
        remedy: Advice on the problem.
    """

    task: str
    check: str
    problem: str | None = None
    remedy: str | None = None


class _ModelChecker:
    def __init__(self, cell: Cell, is_default_vector_task: bool):
        self._cell, self._is_default_vector_task = cell, is_default_vector_task
        self._dataset = cell.make_dataset(inspect_environment(cell.task))
        self._device = cell.compute.get_torch_device()

    def run_checks(self) -> Iterator[CheckResult]:
        yield (result := self._run_check("builds", self._build))
        if result.problem:
            return
        contract_checks = contract.ContractChecker(self._model, self._dataset, self._device).checks
        # The shared loop refuses a model that breaks the contract, so name that check first.
        for name, function in () if self._model.overrides("fit") else contract_checks.items():
            if (result := self._run_check(name, function)).problem:
                yield result
                return
        checks = {
            "trains": self._train,
            **contract_checks,
            "latent space": self._check_latent_space,
            "save and load": self._check_save_and_load,
            "capture": self._check_capture,
        }
        for name, function in checks.items():
            yield (result := self._run_check(name, function))
            if result.problem and name in _FATAL_CHECKS:
                return

    def _run_check(self, name: str, function: Callable[[], None]) -> CheckResult:
        failure = call_catching_errors(function)
        if not isinstance(failure, Failure):
            return CheckResult(self._cell.task.id, name)
        if failure.message.startswith(("ModuleNotFoundError", "ImportError")):
            advice = _IMPORT_ADVICE
        else:
            may_be_unsupported = self._is_default_vector_task and name in ("builds", "shapes")
            advice = _ADVICE[name] + _DEFAULT_TASK_ADVICE * may_be_unsupported
        return CheckResult(self._cell.task.id, name, failure.message, advice)

    def _make_run(self) -> Run:
        return Run(self._cell.seed, self._device, self._cell.compute.get_hardware().precision)

    def _build(self) -> None:
        self._model = self._cell.build(self._dataset.env_metadata).to(self._device)
        check_context(self._model)

    def _train(self) -> None:
        fit(self._model, self._dataset, self._make_run())

    def _check_latent_space(self) -> None:
        rows = TransitionIndex.of(self._dataset.get_split("validation"))
        rows, evaluator = (
            rows[:: len(rows) // _ROW_COUNT + 1],
            ModelEvaluator(self._model, self._device),
        )
        state = evaluator.encode_rows(rows)
        features, predicted_norms = evaluator.get_features(state), []
        # Softmax outputs have a constant 1-norm, and near uniform an almost constant 2-norm too.
        order = min((2, 1), key=lambda p: float(torch.div(*torch.std_mean(features.norm(p, 1)))))
        for _ in range(_ROLLOUT_STEPS):
            state = evaluator.predict(state, rows.get("actions"))
            predicted_norms.append(evaluator.get_features(state, "predict").norm(order, dim=1))
        norm_std, norm = torch.std_mean(features.norm(order, dim=1))
        is_normalized = norm_std < 0.05 * features.var(dim=0).mean().sqrt()
        if is_normalized and (predicted_norms[0] / norm - 1).abs().max() > 0.05:
            predicted = predicted_norms[0].mean()
            raise ModelError(f"states have norm {norm:.3g}, but predictions have {predicted:.3g}")
        if not predicted_norms[-1].mean() <= 1000 * max(float(norm), 1e-2):
            raise ModelError(f"{_ROLLOUT_STEPS} consecutive predictions grow the state 1000-fold")

    def _check_save_and_load(self) -> None:
        reloaded = self._cell.build_with_other_seed(self._dataset.env_metadata)
        load_weights(reloaded, pack(self._model.state_dict(), {}))
        checker = contract.ContractChecker(self._model, self._dataset, self._device)
        checker.check_reloaded(reloaded.to(self._device))

    def _check_capture(self) -> None:
        model = self._cell.build(self._dataset.env_metadata).to(self._device)
        if model.overrides("loss"):
            options = model.context, model.uses_reward, self._device, type(model) is Supervised
            check_capture(model, TrainingData(self._dataset, *options), self._make_run())


def check(
    model: Any, task: Any = None, *, config: dict[str, Any] | None = None, device: str = "auto"
) -> list[CheckResult]:
    """Train a model for a few steps, and test it against the interface.

    Args:
        model: A registered name, `module:Class`, `file.py:Class` or a class.
        task: One task or a list. Default: one with discrete and one with continuous actions.
        config: Changes to the model's `Config`.
        device: As for `run`.

    Returns:
        A result for each check on each task. The model passes if none has a `problem`.

    Raises:
        UsageError: If `model`, `task` or `config` is not valid.
    """
    reference, compute, config = find_model(model), Compute(device), config or {}
    build_config(reference.load(), config)
    requires_pixels = reference.load().requires_pixels
    default_tasks = DEFAULT_PIXEL_TASKS if requires_pixels else DEFAULT_TASKS
    results: list[CheckResult] = []
    with compute.apply_settings():
        for name in as_list(task) or default_tasks:
            cell = Cell(reference, get_task(name), "smoke", 0, config, compute)
            results += _ModelChecker(cell, not task and not requires_pixels).run_checks()
    return results
