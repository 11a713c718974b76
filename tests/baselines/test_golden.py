"""Each registered model's declared `version` must identify its behavior.

Results are reused while a version is unchanged. After an intended change to a model, increment its
`version` and run `python tests/baselines/test_golden.py` to record the new values.
"""

import hashlib
import json
import random
import sys
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from adjepa_bench import Batch, list_models, make_spec
from adjepa_bench.models.state import flatten_state

GOLDEN_PATH = Path(__file__).with_name("golden.json")
MODELS = {e.name: e for e in entry_points(group="adjepa_bench.models") if e.name != "oracle"}
SPACES = {
    "discrete-vector": (Box(-9, 9, (12,), np.float32), Discrete(5)),
    "discrete-grid": (Box(0, 1, (2, 5, 5), np.uint8), Discrete(5)),
    "continuous-pixels": (Box(0, 255, (32, 32, 3), np.uint8), Box(-1, 1, (2,), np.float32)),
}
TRAINING_ATTRIBUTES = (
    *("context", "horizon", "batch_size", "uses_reward"),
    *("gradient_clip", "selection", "selection_start"),
)
WINDOW_COUNT = 6
TOLERANCE = 1e-3  # relative to an entry's largest magnitude; instruction sets differ by under 1e-4


def list_space_names(name):
    if name in list_models(adapters=False):
        return list(SPACES)
    return ["continuous-pixels", *["discrete-vector"] * (not MODELS[name].load().requires_pixels)]


def make_batch(name, model):
    rng = np.random.RandomState(0)  # NumPy guarantees this stream across releases.
    spec, frame_count = model.spec, model.context + model.horizon
    space, shape = spec.observation_space, (WINDOW_COUNT, frame_count - 1)
    obs_shape = (WINDOW_COUNT, frame_count, *space.shape)
    if space.dtype == np.uint8:
        obs = rng.randint(int(space.high.max()) + 1, size=obs_shape)
    else:
        obs = rng.normal(size=obs_shape)
    if spec.discrete:
        actions = torch.tensor(rng.randint(spec.action_dim, size=shape), dtype=torch.int64)
    else:
        actions = torch.tensor(rng.uniform(-1, 1, (*shape, spec.action_dim))).float()
    real = torch.ones(shape, dtype=torch.bool)
    real[0, : model.context - 1] = False
    rewards = torch.tensor(rng.normal(size=shape)).float() * real
    batch = Batch(torch.tensor(obs.astype(space.dtype)), actions, rewards, real, model.context, 0.0)
    if name == "supervised":
        factors = torch.tensor(rng.normal(size=(WINDOW_COUNT, frame_count, 3))).float()
        return replace(batch, controllable=factors)
    return batch


def summarize_tensor(tensor):
    """Return the root mean square and three fixed random projections of the same magnitude."""
    values = tensor.detach().double().flatten().numpy() / tensor.numel() ** 0.5
    projections = np.random.RandomState(1).normal(size=(3, len(values))) @ values
    return [np.linalg.norm(values), *projections]


def compute_record(name, space_name):
    """Return text that must match exactly, and lists of floats that must match within tolerance."""
    observation_space, action_space = SPACES[space_name]
    spec = make_spec("Synthetic-Linear-dw2-v0")
    spec = replace(
        spec,
        observation_space=observation_space,
        action_space=action_space,
        budget=replace(spec.budget, batches=1000, frames=384),
    )
    torch.manual_seed(0)
    random.seed(0)
    model = MODELS[name].load()(spec)
    batch = make_batch(name, model)
    shapes = sorted((key, list(value.shape)) for key, value in model.state_dict().items())
    record = {
        "state_dict_shapes": hashlib.sha256(json.dumps(shapes).encode()).hexdigest()[:16],
        "attributes": " ".join(str(getattr(model, key)) for key in TRAINING_ATTRIBUTES),
    }
    if model.is_trained():
        optimizer = model.make_optimizer()
        record["optimizer"] = type(optimizer).__name__
        for group in optimizer.param_groups:
            settings = [float(group["lr"]), group.get("weight_decay"), *group.get("betas", ())]
            record["optimizer"] += f" {len(group['params'])} {settings}"
        model.loss(batch)  # Running statistics are calibrated at the start of training.
        terms = model.loss(replace(batch, progress=0.3))
        record |= {f"loss/{key}": [term.item()] for key, term in terms.items()}
        sum(terms.values()).backward()
        gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
        record["gradient"] = summarize_tensor(torch.cat(gradients))
    with torch.no_grad():
        z = model.eval().encode(*batch.history())
        record["encode"] = summarize_tensor(flatten_state(z))
        record["predict"] = summarize_tensor(flatten_state(model.predict(z, batch.action())))
        record["channel"] = summarize_tensor(model.channel(z, batch.action()[:, None]))
    if model.is_trained():  # Some loss terms start late in training.
        late_terms = model.train().loss(replace(batch, progress=0.9))
        record["late_loss"] = [sum(late_terms.values()).item()]
    return {
        key: value if isinstance(value, str) else [float(f"{x:.6g}") for x in value]
        for key, value in record.items()
    }


def list_differences(actual, expected):
    def is_equal(a, b):
        if isinstance(a, list) and isinstance(b, list):
            return np.allclose(a, b, rtol=0, atol=TOLERANCE * np.abs(b).max())
        return a == b

    return [
        f"{key} is {actual.get(key)}; expected {expected.get(key)}"
        for key in actual | expected
        if not is_equal(actual.get(key), expected.get(key))
    ]


def update_golden_file(path, names):
    """Record the models in `names` that are new or have a new version.

    Raises:
        ValueError: A model's values changed and its version did not increase. Nothing is written.
    """
    golden = {name: entry for name, entry in json.loads(path.read_text()).items() if name in MODELS}
    for name in names:
        version = MODELS[name].load().version
        records = {space: compute_record(name, space) for space in list_space_names(name)}
        stored = golden.get(name)
        if stored is None or version > stored["version"]:
            golden[name] = {"version": version, **records}
        elif differences := [d for s in records for d in list_differences(records[s], stored[s])]:
            raise ValueError(
                f"{name} changed: {differences[0]}. Set its version to {stored['version'] + 1}"
            )
    path.write_text(format_golden(golden))


def format_golden(golden):
    """Return JSON with one line for each record, so that a diff shows the models that changed."""
    entries = []
    for name, entry in sorted(golden.items()):
        lines = ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in entry.items())
        entries.append(f' "{name}": {{\n{lines}\n }}')
    return "{\n" + ",\n".join(entries) + "\n}\n"


@pytest.mark.parametrize(
    ("name", "space_name"), [(name, space) for name in MODELS for space in list_space_names(name)]
)
def test_model_matches_golden_values_of_its_version(name, space_name):
    stored = json.loads(GOLDEN_PATH.read_text()).get(name, {})
    assert vars(MODELS[name].load())["version"] == stored.get("version"), __doc__
    assert not list_differences(compute_record(name, space_name), stored[space_name]), __doc__


def test_update_refuses_changed_values_until_version_is_incremented(tmp_path, monkeypatch):
    path, model_class = tmp_path / "golden.json", MODELS["blind"].load()
    path.write_text(original := GOLDEN_PATH.read_text())
    monkeypatch.setattr(model_class, "predict", lambda self, z, action: 1.01 * z)
    with pytest.raises(ValueError, match="blind changed: predict is"):
        update_golden_file(path, ["blind"])
    assert path.read_text() == original

    monkeypatch.setattr(model_class, "version", model_class.version + 1)
    update_golden_file(path, ["blind"])
    before, after = json.loads(original), json.loads(path.read_text())
    assert [name for name in before if before[name] != after[name]] == ["blind"]
    assert after["blind"]["version"] == model_class.version


if __name__ == "__main__":
    try:
        update_golden_file(GOLDEN_PATH, MODELS)
    except ValueError as error:
        sys.exit(str(error))
