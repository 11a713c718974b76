"""Time a float32 training step on one core against the matrix products within it.

python benchmarks/step_overhead.py
"""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from adjepa_baselines.jepa_variants import Centered
from adjepa_bench import Batch, make_spec
from adjepa_bench.runner.compute import Compute

_MATRIX_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


class _ProductRecorder(TorchDispatchMode):
    """Records the two factors of each matrix product, with their strides, and its output."""

    def __init__(self) -> None:
        super().__init__()
        self.products: list[tuple[torch.Tensor, ...]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func in _MATRIX_PRODUCTS:
            self.products.append(tuple(t.detach().clone() for t in (*args[-2:], output)))
        return output


def _time_call(function: Callable[[], None]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def time_centered_step(repeat_count: int = 30) -> tuple[float, float]:
    """Return the minimum CPU seconds of `centered`'s step on FourRooms, and of its matrix products.

    The step is the loss, the backward pass, clipping, the optimizer and the EMA update.
    """
    with Compute("cpu", "float32", threads=1).apply_settings():
        torch.manual_seed(0)
        spec = make_spec("FourRooms-Distract-n30-v0", "quick")
        model = Centered(spec)
        frame_count = model.context + model.horizon
        window_count = spec.budget.frames // frame_count
        obs = torch.randint(2, (window_count, frame_count, *spec.observation_space.shape)).byte()
        actions = torch.randint(spec.action_dim, (window_count, frame_count - 1))
        batch = Batch(obs, actions, None, actions >= 0, model.context, 0.0)
        optimizer, recorder = model.make_optimizer(), _ProductRecorder()

        def run_step() -> None:
            optimizer.zero_grad()
            torch.stack(list(model.loss(batch).values())).sum().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), model.gradient_clip, foreach=True)
            optimizer.step()
            with torch.no_grad():
                model.after_step()

        def run_products() -> None:
            for left, right, output in recorder.products:
                torch.mm(left, right, out=output)

        with recorder:
            run_step()
        times = [(_time_call(run_step), _time_call(run_products)) for _ in range(repeat_count)]
    step_times, product_times = zip(*times, strict=True)
    return min(step_times), min(product_times)


if __name__ == "__main__":
    step_seconds, product_seconds = time_centered_step()
    print(
        f"step {1000 * step_seconds:.1f} ms, matrix products {1000 * product_seconds:.1f} ms, "
        f"ratio {step_seconds / product_seconds:.2f}"
    )
