"""Run training steps by replaying a CUDA graph."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from adjepa_bench.data.sampler import TrainingData
from adjepa_bench.errors import ModelError
from adjepa_bench.models.run import Run
from adjepa_bench.models.step import TrainingStep

# Libraries and optimizers allocate their state on first use, which a graph must not record. These
# are ordinary steps of the training: they run the same kernels as a replay.
_WARM_UP_STEPS = 2
_REPLAYS_PER_EVENT = 25  # bounds the queue, so that progress reports and Ctrl-C are timely


class StepRunner:
    """Runs `step` on the next batches of `data`, from a CUDA graph where that is possible.

    A graph needs a static step, and the training split in the device's memory.
    """

    def __init__(
        self, step: TrainingStep, data: TrainingData, run: Run, max_count: int, replay: bool = True
    ) -> None:
        self._step, self._data, self._run = step, data, run
        self._shape = step.model.horizon, step.model.batch_size
        self._sampler = None
        if step.is_static:
            _release_cached_memory(run.device)
            self._sampler = data.make_device_sampler(*self._shape, max_count)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._eager_count = 0
        self._replay = replay and run.device.type == "cuda"

    def run_steps(self, count: int) -> None:
        """Run `count` steps, at most `max_count`."""
        if self._sampler is None:
            for _ in range(count):
                self._step(self._data.sample(*self._shape))
            return
        self._sampler.load_indices(count)
        while count and not (self._replay and self._eager_count == _WARM_UP_STEPS):
            self._data.count_batch()
            self._step(self._sampler.gather_batch())
            self._eager_count, count = self._eager_count + 1, count - 1
        if count:
            self._graph = self._graph or self._capture()
            with self._run.release_lock():
                self._replay_steps(self._graph, count)

    def close(self) -> None:
        """Free the graph now: the garbage collector could do so during another capture."""
        if self._graph is not None:
            torch.cuda.current_stream().synchronize()
            self._graph.reset()
        self._graph = self._sampler = None

    def _capture(self) -> torch.cuda.CUDAGraph:
        assert self._sampler is not None
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would synchronize the device, and so wait for every other cell on it.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            self._step(self._sampler.gather_batch())
        except BaseException as error:
            with suppress(RuntimeError):
                graph.capture_end()
            if not isinstance(error, RuntimeError):
                raise
            raise ModelError(
                f"CUDA graph capture failed; set capturable = False: {error}"
            ) from error
        graph.capture_end()
        return graph

    def _replay_steps(self, graph: torch.cuda.CUDAGraph, count: int) -> None:
        previous, current = (torch.cuda.Event(blocking=True) for _ in range(2))
        for first in range(0, count, _REPLAYS_PER_EVENT):
            for _ in range(min(_REPLAYS_PER_EVENT, count - first)):
                self._data.count_batch()
                graph.replay()
            current.record()
            previous.synchronize()
            previous, current = current, previous
        previous.synchronize()


@contextmanager
def use_capture_stream(device: torch.device) -> Iterator[None]:
    """On CUDA, leave the default stream, which cannot be captured."""
    if device.type != "cuda" or torch.cuda.current_stream(device) != torch.cuda.default_stream(
        device
    ):
        yield
        return
    stream = _get_side_stream(device)
    stream.wait_stream(torch.cuda.default_stream(device))
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        stream.synchronize()


@functools.cache  # cuBLAS keeps a workspace for each stream that it has seen.
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _release_cached_memory(device: torch.device) -> None:
    """Free earlier graphs' memory, but only when needed: doing so synchronizes the device."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        if unused > torch.cuda.mem_get_info(device)[0]:
            torch.cuda.empty_cache()
