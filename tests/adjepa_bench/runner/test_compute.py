from types import SimpleNamespace

import pytest
import torch

from adjepa_bench import UsageError
from adjepa_bench.runner.compute import (
    Compute,
    get_default_job_count,
    get_default_thread_count,
    validate_devices,
)


@pytest.fixture
def two_gpus(monkeypatch):
    """Two GPUs of 12 GiB, and 16 cores."""
    properties = SimpleNamespace(total_memory=12 * 2**30)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.delenv("ADJEPA_BENCH_CUDA_GRAPHS", raising=False)
    monkeypatch.setattr("joblib.cpu_count", lambda: 16)


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        (["gpu"], "device"),
        (["cuda:-1"], "device"),
        (["cuda:2"], "only 2 GPUs"),
        (["cuda", "cuda:0"], "distinct GPUs"),
        (["cpu", "cuda:1"], "distinct GPUs"),
        ([], "distinct GPUs"),
    ],
)
def test_invalid_devices_are_refused(two_gpus, devices, message):
    with pytest.raises(UsageError, match=message):
        validate_devices(devices)


def test_defaults_follow_cells_cores_and_gpu_memory(two_gpus):
    validate_devices(["cuda:1", "cuda:0"])
    assert get_default_job_count(["auto"], 100) == 4
    assert get_default_job_count(["cuda:0", "cuda:1"], 100) == 8
    assert get_default_job_count(["cuda:0", "cuda:1"], 3) == 3
    assert get_default_job_count(["cpu"], 100, thread_count=8) == 2
    assert [get_default_thread_count(1, device) for device in ("cpu", "auto")] == [4, 1]


def test_without_graphs_each_gpu_runs_one_cell(two_gpus, monkeypatch):
    monkeypatch.setenv("ADJEPA_BENCH_CUDA_GRAPHS", "0")
    assert get_default_job_count(["cuda:0", "cuda:1"], 100) == 2
    monkeypatch.setenv("ADJEPA_BENCH_CUDA_GRAPHS", "yes")
    with pytest.raises(UsageError, match="ADJEPA_BENCH_CUDA_GRAPHS must be 0 or 1"):
        get_default_job_count(["cuda"], 100)


@pytest.mark.parametrize(
    "make_context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_callers_modes_do_not_affect_training_and_are_restored(make_context):
    def get_modes():
        return (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled("cpu"),
        )

    def train():
        with Compute("cpu").apply_settings():
            torch.manual_seed(0)
            layer, inputs = torch.nn.Linear(4, 4), torch.randn(8, 4)
            optimizer = torch.optim.SGD(layer.parameters(), 0.1)
            for _ in range(3):  # A stale cache of cast weights would repeat the first gradient.
                optimizer.zero_grad()
                with torch.autocast("cpu"):
                    loss = layer(inputs).square().mean()
                loss.backward()
                optimizer.step()
            return layer(inputs).detach()

    expected = train()
    with make_context():
        modes = get_modes()
        torch.testing.assert_close(train(), expected, atol=0, rtol=0)
        assert get_modes() == modes
