"""The training server, on the CPU: a graph is all that differs on a GPU."""

from contextlib import closing

import pytest
import torch

from adjepa_bench import Spec, TrainingData, get_task
from adjepa_bench.data.dataset import Dataset
from adjepa_bench.models.checkpoints import Checkpoint
from adjepa_bench.models.registry import find_model
from adjepa_bench.models.run import Run
from adjepa_bench.models.training import run_loop
from adjepa_bench.runner.compute import Compute
from adjepa_bench.runner.curves import receive_points
from adjepa_bench.runner.plan import plan_cells
from adjepa_bench.runner.streams import TrainingServer, train_on_server
from adjepa_bench.tasks.inspection import inspect_environment
from adjepa_bench.utils.pinning import pin_sources


def test_a_cell_ends_with_the_same_weights_with_the_server_and_after_its_exit(tmp_path, examples):
    (source := tmp_path / "model.py").write_text((examples / "models.py").read_text())
    task, reference = get_task("Synthetic-Linear-dw2-v0"), find_model(f"{source}:Tiny")
    (planned,) = plan_cells([reference], [task], [0], "smoke", {}, Compute("cpu"), controls=False)
    source.write_text("raise ImportError")  # The server must use the code as it was planned.
    metadata, budget = inspect_environment(task), task.get_budget("smoke")

    remote_points = []

    def train(name, address=None):
        """Return the weights, and the steps that ran on the server and in this process."""
        torch.manual_seed(3)
        remote_steps, local_steps = [], []
        model = reference.load()(Spec.of(task, metadata, budget))
        run = Run(0, torch.device("cpu"), checkpoint=Checkpoint(tmp_path / name, "identity"))
        data = TrainingData(Dataset(task, metadata, budget, 0), 1, False, run.device)
        data.open_splits()
        data = data.copy_with_report(lambda stage, done, total: local_steps.append(done))
        if address:
            report = receive_points(
                lambda stage, done, total: remote_steps.append(done),
                lambda index, point: remote_points.append(point),
            )
            train_on_server(address, planned.cell, report, model, data, run)
        run_loop(model, data, run, capture=True)
        return model.state_dict(), len(remote_steps), len(local_steps)

    with Compute("cpu").apply_settings(), pin_sources(planned.cell.sources):
        expected, *_ = train("local")
        with closing(TrainingServer()) as server:
            address = server.get_address(Compute("cpu"))
            weights, *step_counts = train("remote", address)
        assert step_counts == [20, 0]
        assert [point["step"] for point in remote_points] == [5, 10, 15, 20]
        torch.testing.assert_close(weights, expected, atol=0, rtol=0)

        with pytest.warns(UserWarning, match="training in the worker"):
            weights, *step_counts = train("fallback", address)
        assert step_counts == [0, 20]
        torch.testing.assert_close(weights, expected, atol=0, rtol=0)
