import pytest
import torch

from adjepa_bench import get_task
from adjepa_bench.models.registry import find_model
from adjepa_bench.runner.cell import Cell
from adjepa_bench.runner.workers import create_workers


class EchoProcess:
    """Stands in for a child process: it returns the device and the server of a cell."""

    def __init__(self, environment=None):
        pass

    def start(self):
        pass

    def call(self, report, function, *args):
        return id(self) if len(args) == 1 else (args[0].compute.device, args[2])


@pytest.mark.parametrize(("use_graphs", "server_count"), [("1", 2), ("0", 0)])
def test_workers_alternate_between_gpus_and_share_a_server_on_each(
    monkeypatch, use_graphs, server_count
):
    monkeypatch.setenv("ADJEPA_BENCH_CUDA_GRAPHS", use_graphs)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for module in ("workers", "streams"):
        monkeypatch.setattr(f"adjepa_bench.runner.{module}.ChildProcess", EchoProcess)
    cell = Cell(find_model("centered"), get_task("Synthetic-Linear-dw2-v0"), "smoke", 0)
    workers = create_workers(["cuda:0", "cuda:1"], job_count=8, cell_count=4)
    placements = [worker.run(cell, None, None) for worker in workers]
    assert [device for device, _ in placements] == ["cuda:0", "cuda:1"] * 2
    assert placements[:2] == placements[2:]
    assert len({server for _, server in placements if server}) == server_count
