"""The device, thread count and precision with which a cell runs."""

import ctypes
import platform
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import joblib
import torch
from threadpoolctl import threadpool_limits

from adjepa_bench.errors import UsageError, make_unknown_name_error
from adjepa_bench.models.capture import are_graphs_enabled
from adjepa_bench.models.rng import preserve_random_state
from adjepa_bench.results.schema import Hardware

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_DEVICE_PATTERN = re.compile(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?")
_PRECISIONS = ("auto", "float32", "bfloat16")
# These limit the defaults only.
_MAX_THREADS = 4  # The networks are too small to use more.
_MAX_JOBS = 16  # for each device; a pixel cell holds about 1 GB
_GPU_BYTES_PER_JOB = 3 * 2**30  # a CUDA context, a training split and a graph


@dataclass(frozen=True)
class Compute:
    """The requested settings. "auto" is resolved on the machine that runs the cell.

    Attributes:
        device: "auto" (CUDA if it is available, else the CPU), "cpu", "mps", "cuda" or "cuda:N".
        precision: "auto", "float32" or "bfloat16".
        threads: The number of CPU threads.

    Raises:
        UsageError: A value is invalid.
    """

    device: str = "auto"
    precision: str = "auto"
    threads: int = 1

    def __post_init__(self) -> None:
        if not _DEVICE_PATTERN.fullmatch(str(self.device)):
            names = ("auto", "cpu", "mps", "cuda", "cuda:N")
            raise make_unknown_name_error("device", str(self.device), names)
        if self.precision not in _PRECISIONS:
            raise make_unknown_name_error("precision", self.precision, _PRECISIONS)
        if self.threads < 1:
            raise UsageError(f"threads must be at least 1, not {self.threads}")

    def get_torch_device(self) -> torch.device:
        """Return the device. Raise `UsageError` if this machine does not have it."""
        if self.device == "auto":
            return torch.device("cuda" if torch.cuda.is_available() else "cpu")
        device = torch.device(self.device)
        module, kind = torch.get_device_module(device), device.type.upper()
        if not module.is_available():
            raise UsageError(f"device {device} was requested, but torch finds no {kind} device")
        if device.index and device.index >= (count := module.device_count()):
            raise UsageError(f"device {device} was requested, but torch finds only {count} GPUs")
        return device

    def get_hardware(self) -> Hardware:
        """Describe the machine and the resolved settings, for a result."""
        cpu, device = torch.cpu.get_capabilities(), self.get_torch_device()
        # Without native instructions, bfloat16 is slower than float32.
        if device.type == "cuda":
            name = torch.cuda.get_device_name(device)
            has_bfloat16 = torch.cuda.get_device_capability(device)[0] >= 8
        else:
            name = device.type
            has_bfloat16 = name == "cpu" and bool(cpu.get("avx512_bf16") or cpu.get("amx_bf16"))
        use_bfloat16 = self.precision == "bfloat16" or (self.precision == "auto" and has_bfloat16)
        return Hardware(
            cpu=str(cpu.get("cpu_name") or platform.machine()),
            device=name,
            threads=self.threads,
            precision="bfloat16" if use_bfloat16 else "float32",
        )

    @contextmanager
    def apply_settings(self) -> Iterator[None]:
        """Apply these settings, with gradients enabled and the caller's autocast suspended.

        On exit, the caller's thread count, modes and random state are restored.
        """
        _configure_malloc()
        device = self.get_torch_device()
        with ExitStack() as stack:
            if device.type == "cuda":
                stack.enter_context(torch.cuda.device(device))
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            for context in (
                threadpool_limits(self.threads),
                torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
                preserve_random_state(device),
                _enable_autograd(),
                _suspend_autocast({"cpu", device.type}),
            ):
                stack.enter_context(context)
            torch.set_num_threads(self.threads)
            yield


def validate_devices(devices: Sequence[str]) -> None:
    """Raise `UsageError` unless `devices` is one available device, or several distinct GPUs."""
    resolved = [Compute(device).get_torch_device() for device in devices]
    indices = {device.index or 0 for device in resolved if device.type == "cuda"}
    if len(devices) != 1 and not 0 < len(indices) == len(devices):
        raise UsageError(
            "device must be one device, or distinct GPUs such as cuda:0 cuda:1, not "
            f"{list(devices)}"
        )


def get_default_job_count(devices: Sequence[str], cell_count: int, thread_count: int = 1) -> int:
    """Return how many of `cell_count` cells to run at once, over all of `devices`."""
    limit = 0
    for device in (Compute(name).get_torch_device() for name in devices):
        if device.type == "cuda" and are_graphs_enabled():
            memory = torch.cuda.get_device_properties(device).total_memory
            limit += max(min(memory // _GPU_BYTES_PER_JOB, _MAX_JOBS), 1)
        else:
            limit += _MAX_JOBS if device.type == "cpu" else 1
    core_limit = max(joblib.cpu_count() // max(thread_count, 1), len(devices))
    return max(min(cell_count, core_limit, limit), 1)


def get_default_thread_count(jobs: int = 1, device: str = "cpu") -> int:
    """Return the thread count for each of `jobs` cells.

    It is 1 beside a GPU, so that the scores there do not depend on `jobs`.
    """
    if Compute(device).get_torch_device().type != "cpu":
        return 1
    return max(min(joblib.cpu_count() // jobs, _MAX_THREADS), 1)


@contextmanager
def _enable_autograd() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield


@contextmanager
def _suspend_autocast(device_types: set[str]) -> Iterator[None]:
    """Leave the caller's autocast contexts.

    `autocast(enabled=False)` is not enough. Only the outermost context clears the cache of cast
    weights, so every training step would see the weights of the first.
    """
    enabled = {name: torch.is_autocast_enabled(name) for name in device_types}
    torch.autocast_increment_nesting()
    depth = torch.autocast_decrement_nesting()
    for _ in range(depth):
        torch.autocast_decrement_nesting()
    for name in device_types:
        torch.set_autocast_enabled(name, False)
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        for _ in range(depth):
            torch.autocast_increment_nesting()
        for name, is_enabled in enabled.items():
            torch.set_autocast_enabled(name, is_enabled)


def _configure_malloc() -> None:
    """Keep glibc from unmapping large blocks after each step, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc" and sys.platform == "linux":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**30)
        mallopt(_M_MMAP_THRESHOLD, 2**25)  # the maximum that glibc 2.34 and older accept
