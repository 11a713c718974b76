"""Record the torch operators of a training step, as a CUDA graph would."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Number
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from adjepa_bench.errors import ModelError

_TORCH_DIRECTORY = str(Path(torch.__file__).parent)


class OperatorTrace(TorchDispatchMode):
    """Lists each operator with the arguments that a graph would hold as constants.

    Raises `ModelError` at an operator that moves data between the host and a GPU.

    Attributes:
        calls: For each call, the operator, its constants, and its file and line.
        is_paused: Whether calls are ignored.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.calls: list[tuple[str, Any, str]] = []
        self.is_paused = False
        self._device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.is_paused and func.namespace != "profiler":
            if _transfers_data(func, args):
                raise _make_transfer_error(str(func))
            constants = self._get_constants([args, list((kwargs or {}).values())], func)
            self.calls.append((str(func), constants, _get_caller()))
        return func(*args, **kwargs or {})

    def _get_constants(self, value: Any, func: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._get_constants(item, func) for item in value]
        if not isinstance(value, Tensor):  # The repr of a storage would read the device.
            return repr(value) if isinstance(value, Number | str) else type(value).__name__
        is_literal = func is torch.ops.aten.lift_fresh.default
        if value.ndim == 0 and (is_literal or value.device.type != self._device.type):
            return repr(value.item())
        return tuple(value.shape)


class _HostAccessGuard(TorchFunctionMode):
    """Covers what the operators of the CPU do not show about the same code on a GPU."""

    def __init__(self, trace: OperatorTrace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace, was_paused = self._trace, self._trace.is_paused
        if func in (Tensor.tolist, Tensor.numpy, Tensor.cpu) and not was_paused:
            raise _make_transfer_error(f"Tensor.{func.__name__}")
        # one_hot reads its indices only on the CPU, to validate them.
        trace.is_paused = was_paused or func is torch.nn.functional.one_hot
        try:
            return func(*args, **kwargs or {})
        finally:
            trace.is_paused = was_paused


def trace_step(
    run_step: Callable[[], None], optimizers: list[torch.optim.Optimizer], device: torch.device
) -> list[tuple[str, Any, str]]:
    """Call `run_step`, and return `OperatorTrace.calls`.

    Raises:
        ModelError: The step moves data between the host and the device.
    """
    trace = OperatorTrace(device)
    if device.type == "cuda":
        with _forbid_synchronization(), trace:
            run_step()
        return trace.calls
    # On the CPU, optimizers read their step counts and rates on the host.
    handles = []
    for optimizer in optimizers:
        handles += [
            optimizer.register_step_pre_hook(lambda *_: setattr(trace, "is_paused", True)),
            optimizer.register_step_post_hook(lambda *_: setattr(trace, "is_paused", False)),
        ]
    with _HostAccessGuard(trace), trace:
        run_step()
    for handle in handles:
        handle.remove()
    return trace.calls


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch labels this mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)


def _transfers_data(func: Any, args: Any) -> bool:
    if func is torch.ops.aten.lift_fresh.default:  # torch.tensor, torch.from_numpy
        return args[0].ndim > 0 or not args[0].is_cpu
    if func is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.data_dependent_output in func.tags or (
        torch.Tag.dynamic_output_shape in func.tags
    )


def _make_transfer_error(operation: str) -> ModelError:
    return ModelError(f"{operation} at {_get_caller()} moves data between the host and the device")


def _get_caller() -> str:
    """Return the file and line of the innermost frame outside torch and this module."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith((_TORCH_DIRECTORY, __file__)):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
