from dataclasses import replace

import pytest
import torch

from adjepa_bench import ModelError, TrainingData, get_task
from adjepa_bench.data.dataset import Dataset
from adjepa_bench.tasks.inspection import inspect_environment


@pytest.mark.parametrize("task_id", ["FourRooms-Distract-n10-v0", "Synthetic-Continuous-dw16-v0"])
@pytest.mark.parametrize(("context", "horizon", "size"), [(1, 1, None), (6, 3, 20)])
def test_device_sampler_gathers_the_batches_of_sample(task_id, context, horizon, size):
    task = get_task(task_id)
    dataset = Dataset(task, inspect_environment(task), task.get_budget("smoke"), 0)
    host, data = (TrainingData(dataset, context, True, torch.device("cpu"), True) for _ in range(2))
    sampler, padding_count = data.make_device_sampler(horizon, size, 8), 0
    for count in (8, 5, 7):
        sampler.load_indices(count)
        for _ in range(count):
            data.count_batch()
            expected = host.sample(horizon, size)
            expected = replace(expected, progress=torch.tensor(expected.progress))
            torch.testing.assert_close(vars(sampler.gather_batch()), vars(expected), atol=0, rtol=0)
            padding_count += int((~expected.real).sum())
    assert bool(padding_count) == (context > 1)
    with pytest.raises(ModelError, match="more than its 20 batches"):
        data.count_batch()
