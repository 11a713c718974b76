"""Each adapter on its real library. A missing library fails these tests."""

import random
import tomllib
from dataclasses import replace

import pytest
import torch

import adjepa_bench
from adjepa_bench import UsageError, list_models
from adjepa_bench.data.dataset import Dataset
from adjepa_bench.models.checkpoints import Checkpoint
from adjepa_bench.models.registry import find_model
from adjepa_bench.tasks.inspection import inspect_environment

ADAPTERS = sorted(set(list_models()) - set(list_models(adapters=False)))
CHEETAH, GRID = "DMC-CheetahRun-Clean-v0", "FourRooms-Distract-n30-v0"
WITHOUT_EXTRA = """
import sys
sys.modules.update(dict.fromkeys(["stable_worldmodel", "torchrl", "transformers", "hydra"]))
from adjepa_bench import list_models
from adjepa_bench.cli import main
from adjepa_bench.models.registry import find_model

assert all(find_model(name).get_version() for name in list_models() if name != "oracle")
main(["run", "--model", "swm-lewm", "--budget", "smoke"])
"""


def make_spec(task_id=CHEETAH):
    return adjepa_bench.make_spec(task_id, "smoke")


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("swm-lewm", CHEETAH),
        ("swm-pldm", GRID),
        ("swm-tdmpc2", CHEETAH),
        ("torchrl-dreamerv3", GRID),
        ("swm-dino-wm", "Freeway-RAM-fs4-v0"),
    ],
)
def test_adapter_passes_check(name, task):
    config = {"batch_size": 4} | ({"grid_size": 1} if name == "swm-dino-wm" else {})
    assert [r.problem for r in adjepa_bench.check(name, task, config=config)] == [None] * 9


@pytest.mark.parametrize("name", ["swm-lewm", "swm-tdmpc2", "torchrl-dreamerv3"])
def test_interrupted_training_resumes_to_the_same_weights(name, tmp_path):
    task, model_class, steps = adjepa_bench.get_task(CHEETAH), find_model(name).load(), []
    spec = replace(make_spec(), budget=replace(task.get_budget("smoke"), batches=7))

    def train(checkpoint=None, interrupted_step=None):
        def report(stage, step, total):
            if stage == "training":
                steps.append(step)
                if step == interrupted_step:
                    raise InterruptedError

        random.seed(0), torch.manual_seed(0)
        model, device = model_class(spec, model_class.Config(batch_size=2)), torch.device("cpu")
        dataset = Dataset(task, inspect_environment(task), spec.budget, 0, report)
        data = adjepa_bench.TrainingData(dataset, model.context, model.uses_reward, device)
        model.fit(data, adjepa_bench.Run(0, device, checkpoint=checkpoint))
        return model.state_dict()

    expected, checkpoint = train(), Checkpoint(tmp_path / "checkpoint", "key")
    with pytest.raises(InterruptedError):
        train(checkpoint, interrupted_step=6)
    steps.clear()
    torch.testing.assert_close(train(checkpoint), expected, rtol=0, atol=0)
    assert steps == [6, 7]


def test_missing_extra_names_its_install_command(python, tmp_path):
    completed = python(WITHOUT_EXTRA, cwd=tmp_path)
    assert completed.returncode == 2, completed.stderr
    assert 'pip install ".[adapters]"' in " ".join(completed.stderr.split())


@pytest.mark.parametrize("name", ADAPTERS)
def test_card_declares_reward_and_pretraining(name, repository):
    card = tomllib.loads((repository / f"leaderboards/cards/{name}.toml").read_text("utf-8"))
    assert card["uses_reward"] == find_model(name).load().uses_reward
    assert ("dinov2" in card["outside_data"]) == (name == "swm-dino-wm")


@pytest.mark.parametrize(
    ("name", "size", "feature_shape", "million_parameters"),
    [
        ("swm-lewm", "published", (2, 192), (15, 19)),
        ("swm-tdmpc2", "published", (512,), (4.5, 5.5)),
        ("torchrl-dreamerv3", "12m", (2048 + 32 * 16,), (6, 12)),
    ],
)
def test_published_size_has_the_published_latent(name, size, feature_shape, million_parameters):
    model_class, spec = find_model(name).load(), make_spec()
    model = model_class(spec, model_class.Config(size=size)).eval()
    obs = torch.zeros(1, model.context, 64, 64, 3, dtype=torch.uint8)
    with torch.no_grad():
        state = model.predict(
            model.encode(obs, torch.zeros(1, model.context - 1, 6)), torch.ones(1, 6)
        )
    assert model.get_features(state).shape[1:] == feature_shape
    low, high = million_parameters
    assert low < sum(p.numel() for p in model.parameters() if p.requires_grad) / 1e6 < high
    assert model.batch_size * (model.context + model.horizon) <= spec.budget.frames


def test_dino_wm_refuses_vector_observations():
    with pytest.raises(UsageError, match="takes uint8 frames"):
        find_model("swm-dino-wm").load()(make_spec(GRID))


@pytest.mark.parametrize("task_id", [CHEETAH, GRID])
def test_default_action_statistics_standardize_the_uniform_policy(task_id):
    spec = make_spec(task_id)
    spec.action_space.seed(0)
    actions = torch.stack([torch.as_tensor(spec.action_space.sample()) for _ in range(3000)])
    std, mean = torch.std_mean(find_model("swm-lewm").load()(spec).action_input(actions), dim=0)
    assert mean.abs().max() < 0.08 and (std - 1).abs().max() < 0.08
