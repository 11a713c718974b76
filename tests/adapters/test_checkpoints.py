"""A checkpoint that a library's own code saved gives that library's latents through our adapter."""

import json
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from torch.nn import functional as F

import adjepa_bench
from adjepa_bench import UsageError

TASK = "DMC-CheetahRun-Clean-v0"
SWM = "stable_worldmodel.wm"
GENERATOR = torch.Generator().manual_seed(0)
OBS = torch.randint(256, (2, 5, 64, 64, 3), generator=GENERATOR).byte()
ACTIONS = torch.rand(2, 8, 6, generator=GENERATOR) * 2 - 1
ACTION_MEAN, ACTION_STD = 0.1, 0.5
STATISTICS = {"action_mean": [ACTION_MEAN] * 6, "action_std": [ACTION_STD] * 6}
TDMPC2_CONFIG = {
    "_target_": f"{SWM}.tdmpc2.TDMPC2",
    "cfg": {
        "action_dim": 6,
        "image_size": 56,
        "wm": {"encoding": {"pixels": 16}, "tau": 0.01, "mlp_dim": 8, "num_bins": 5, "num_q": 2},
    },
}


def make_lewm_config(module="lewm", class_name="LeWM", history_size=3, action_dim=6):
    vit = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 3}
    vit |= {"intermediate_size": 8, "patch_size": 14, "image_size": 28}
    predictor = {"depth": 1, "heads": 2, "mlp_dim": 8, "input_dim": 12, "hidden_dim": 12}
    parts = f"{SWM}.{module}.module"
    return {
        "_target_": f"{SWM}.{module}.{class_name}",
        "encoder": {
            "_target_": "transformers.ViTModel",
            "config": {"_target_": "transformers.ViTConfig", **vit},
            "add_pooling_layer": False,
        },
        "predictor": {"_target_": f"{parts}.Predictor", "num_frames": history_size, **predictor},
        "action_encoder": {"_target_": f"{parts}.Embedder", "input_dim": action_dim, "emb_dim": 12},
        "projector": {
            "_target_": f"{parts}.MLP",
            "input_dim": 12,
            "hidden_dim": 8,
            "norm_fn": {"_target_": "torch.nn.BatchNorm1d", "_partial_": True},
        },
    }


def save_with_library(config, directory):
    """Return the library's network, with random weights, and the directory that it was saved in."""
    from hydra.utils import instantiate
    from omegaconf import OmegaConf
    from stable_worldmodel.wm.utils import save_pretrained

    torch.manual_seed(1)
    network = instantiate(config).eval().requires_grad_(False)
    for name, parameter in network.named_parameters():
        if not name.startswith("backbone"):  # LeWM starts with no dependence on the action.
            parameter.add_(0.1 * torch.randn_like(parameter))
    save_pretrained(network, "run", OmegaConf.create(config), cache_dir=directory)
    return network, directory / "checkpoints/run"


def load_adapter(name, path, **config):
    return adjepa_bench.load_model(name, None, TASK, config={"checkpoint": str(path), **config})


def preprocess(obs, image_size):
    from torchvision.transforms import v2

    steps = [
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        v2.Resize(image_size),
    ]
    return v2.Compose(steps)(obs.movedim(-1, -3))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@torch.no_grad()
def roll_out(model, step_count):
    """Return the features of the first window, and those after each of `step_count` actions."""
    first = model.context - 1
    state = model.encode(OBS[:, : first + 1], ACTIONS[:, :first])
    features = [model.get_features(state)]
    for step in range(first, first + step_count):
        state = model.predict(state, ACTIONS[:, step])
        features.append(model.get_features(state))
    return torch.stack(features, dim=1)


@pytest.mark.parametrize(
    ("module", "class_name", "history_size", "frameskip"),
    [("lewm", "LeWM", 3, 5), ("lewm", "LeWM", 1, 1), ("pldm", "PLDM", 3, 1)],
)
def test_lewm_and_pldm_match_the_librarys_rollout(
    module, class_name, history_size, frameskip, tmp_path
):
    config = make_lewm_config(module, class_name, history_size, 6 * frameskip)
    network, path = save_with_library(config, tmp_path)
    model = load_adapter(f"swm-{module}", path, frameskip=frameskip, scored_frames=1, **STATISTICS)
    pixels = preprocess(OBS[:, :history_size], 28)
    actions = torch.cat([(ACTIONS - ACTION_MEAN) / ACTION_STD] * frameskip, dim=-1)
    plan = actions[:, None, : history_size + 3]
    expected = network.rollout({"pixels": pixels[:, None]}, plan)["predicted_emb"][:, 0]
    assert_close(roll_out(model, 4)[:, :, 0], expected[:, history_size - 1 :])


def test_dino_wm_matches_the_librarys_prediction(tmp_path):
    parts = f"{SWM}.prejepa.module"
    predictor = {"num_patches": 4, "num_frames": 2, "dim": 394, "depth": 1, "heads": 1}
    config = {
        "_target_": f"{SWM}.PreJEPA",
        "encoder": {"_target_": f"{parts}.create_backbone", "name": "dinov2_small"},
        "predictor": {"_target_": f"{parts}.CausalPredictor", "mlp_dim": 8, **predictor},
        "extra_encoders": {
            "_target_": "torch.nn.ModuleDict",
            "modules": {"action": {"_target_": f"{parts}.Embedder", "in_chans": 6}},
        },
        "history_size": 2,
    }
    network, path = save_with_library(config, tmp_path)
    actions = (ACTIONS[:, :2] - ACTION_MEAN) / ACTION_STD
    tokens = network.encode({"pixels": preprocess(OBS[:, :2], 28), "action": actions})["emb"]
    features = roll_out(load_adapter("swm-dino-wm", path, **STATISTICS), 1)
    assert_close(features[:, 0], tokens[..., :384])
    assert_close(features[:, 1, -1], network.predict(tokens)[:, -1, :, :384])


def test_tdmpc2_matches_the_library_and_is_scored_from_the_command_line(tmp_path, cli):
    network, path = save_with_library(TDMPC2_CONFIG, tmp_path)
    z = network.encode({"pixels": preprocess(OBS[:, 0], 56)})
    expected = torch.stack([z, network(z, ACTIONS[:, 0])[0]], dim=1)
    assert_close(roll_out(load_adapter("swm-tdmpc2", path / "weights.pt"), 1), expected)

    flags = ["--task", TASK, "--budget", "smoke", "--no-controls", "--threads", 1, "--json"]
    for command in ("score", "run"):
        model_flags = ["--model", "swm-tdmpc2", "--model.checkpoint", path]
        output = cli(command, *model_flags, *flags, "--out", command)
        assert output.status == 0, output.err
        (result,) = adjepa_bench.read_results(tmp_path / command)
        assert (result.training.loop, result.latent_size) == ("elsewhere", 16)
        assert set(result.config_changes) == {"checkpoint", "checkpoint_hash"}


def test_dreamer_matches_the_librarys_rollout(tmp_path):
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModule
    from torchrl import modules
    from torchrl.checkpoint import Checkpoint

    torch.manual_seed(1)
    sizes = {"hidden_dim": 64, "rnn_hidden_dim": 512, "num_categoricals": 32, "num_classes": 4}
    encoder = modules.DreamerV3ImageEncoder(depth=4)
    prior = modules.RSSMPriorV3(action_dim=6, recurrent_model="block_gru", **sizes)
    posterior = modules.RSSMPosteriorV3(obs_embed_dim=256, use_rms_norm=True, **sizes)
    with torch.no_grad():  # With one certain class, the library's sample equals its mean.
        for parameter in posterior.obs_rnn_to_post_projector[-1].parameters():
            parameter.mul_(1e5)
    Checkpoint(encoder=encoder, prior=prior, posterior=posterior, step=7).save(tmp_path / "run")

    belief, state = ("next", "belief"), ("next", "state")
    rollout = modules.RSSMRolloutV3(
        TensorDictModule(
            prior, ["state", "belief", "action"], [("next", "prior_logits"), state, belief]
        ),
        TensorDictModule(
            posterior, [belief, ("next", "encoded_latents")], [("next", "posterior_logits"), state]
        ),
    )
    inputs = {"state": torch.zeros(2, 5, 128), "belief": torch.zeros(2, 5, 512)}
    inputs["action"] = F.pad(ACTIONS[:, :4], (0, 0, 1, 0))
    inputs["next", "encoded_latents"] = encoder(OBS.movedim(-1, -3))
    expected = rollout(TensorDict(inputs, [2, 5]))["next"]

    model = load_adapter("torchrl-dreamerv3", tmp_path / "run", size="1m")
    z = model.encode(OBS[:, :4], ACTIONS[:, :3])
    predicted = model.predict(z, ACTIONS[:, 3])
    tolerance = {"atol": 0.03, "rtol": 0}  # The adapter mixes in 1% of the uniform distribution.
    torch.testing.assert_close(z, (expected["state"][:, 3], expected["belief"][:, 3]), **tolerance)
    torch.testing.assert_close(predicted[1], expected["belief"][:, 4], **tolerance)
    probabilities = expected["prior_logits"][:, 4].softmax(-1).flatten(1)
    torch.testing.assert_close(predicted[0], probabilities, **tolerance)

    with pytest.raises(UsageError, match="at this size"):
        load_adapter("torchrl-dreamerv3", tmp_path / "run")


def test_parameter_names_of_transformers_4_are_converted(tmp_path):
    network, path = save_with_library(make_lewm_config(), tmp_path)
    expected = roll_out(load_adapter("swm-lewm", path), 1)
    network.encoder.save_pretrained(tmp_path / "vit")  # which writes those names
    encoder = safetensors.torch.load_file(tmp_path / "vit/model.safetensors")
    assert "encoder.layer.0.attention.attention.query.weight" in encoder
    state = {k: v for k, v in network.state_dict().items() if not k.startswith("encoder.")}
    state |= {f"encoder.{key}": value for key, value in encoder.items()}
    torch.save(state, path / "weights.pt")
    assert torch.equal(roll_out(load_adapter("swm-lewm", path), 1), expected)

    del state["encoder.layernorm.bias"]
    torch.save(state, path / "weights.pt")
    with pytest.raises(UsageError, match=r"Missing key.*encoder\.layernorm\.bias"):
        load_adapter("swm-lewm", path)


def test_published_configuration_loads_without_stable_pretraining(tmp_path):
    config = make_lewm_config()
    config["encoder"]["config"] |= {"hidden_size": 192, "num_hidden_layers": 12}
    config["encoder"]["config"] |= {"intermediate_size": 768}
    config["projector"] |= {"input_dim": 192, "output_dim": 12}
    network, path = save_with_library(config, tmp_path)
    config["encoder"] = {"_target_": "stable_pretraining.backbone.utils.vit_hf", "size": "tiny"}
    config["encoder"] |= {"patch_size": 14, "image_size": 28}
    config["encoder"] |= {"pretrained": False, "use_mask_token": False}
    (path / "config.json").write_text(json.dumps(config))
    expected = network.encode({"pixels": preprocess(OBS[:, :3], 28)})["emb"][:, 1:]
    assert_close(roll_out(load_adapter("swm-lewm", path), 0)[:, 0], expected)


@pytest.mark.parametrize(
    ("file_name", "contents", "message"),
    [
        ("config.json", '{"_target_": "builtins.print"}', "names builtins.print"),
        ("config.json", '{"x": ["${y}"]}', "interpolation"),
        ("config.json", '{"lr": 0.1}', "has no _target_"),
        ("config.json", json.dumps(TDMPC2_CONFIG), "holds a TDMPC2, not a LeWM"),
        ("config.json", "{", "cannot load"),
        ("weights.pt", "", "not a state dict"),
        ("weights.pt", "not a checkpoint", "not a state dict"),
        ("other.pt", "", "has 2 .pt files"),
    ],
)
def test_invalid_checkpoint_is_refused(file_name, contents, message, tmp_path):
    _, path = save_with_library(make_lewm_config(), tmp_path)
    (path / file_name).write_text(contents)
    with pytest.raises(UsageError, match=message):
        load_adapter("swm-lewm", path)


def test_checkpoint_for_other_inputs_is_refused(tmp_path):
    _, path = save_with_library(make_lewm_config(action_dim=30), tmp_path)
    with pytest.raises(UsageError, match="set frameskip to 5"):
        load_adapter("swm-lewm", path)
    _, path = save_with_library(TDMPC2_CONFIG, tmp_path)
    with pytest.raises(UsageError, match="and 6 action values"):
        adjepa_bench.load_model("swm-tdmpc2", None, config={"checkpoint": str(path)})


def test_configuration_identifies_the_checkpoints_contents(tmp_path):
    network, path = save_with_library(make_lewm_config(), tmp_path)
    config = load_adapter("swm-lewm", path).config
    network.predictor.pos_embedding.add_(1)
    torch.save(network.state_dict(), path / "weights.pt")
    assert load_adapter("swm-lewm", path).config.checkpoint_hash != config.checkpoint_hash
    with pytest.raises(UsageError, match="has changed"):
        replace(config)
