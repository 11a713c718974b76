"""torchrl's DreamerV3 world model, without the actor and the critic."""

import math
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from adjepa_adapters.base import Adapter, Preset
from adjepa_adapters.dreamer_actions import infer_actions
from adjepa_adapters.inputs import get_observation_size, make_unit_action_input, resize_frames
from adjepa_bench import Batch, Spec, UsageError

_PUBLISHED_IMAGE_SIZE = 64
_UNIMIX = 0.01
_REWARD_BIN_COUNT = 255
_MAX_WARMUP_STEPS = 1000
_CHECKPOINT_COMPONENTS = ("encoder", "prior", "posterior")
State = tuple[Tensor, Tensor]  # the class probabilities [B, categoricals * classes], the belief


@dataclass(frozen=True, kw_only=True)
class _Preset(Preset):
    belief_dim: int
    width: int
    class_count: int
    categorical_count: int = 32
    channel_count: int  # the convolutions have multiples of it
    channel_factors: tuple[int, ...] = (2, 3, 4, 4)
    image_size: int = _PUBLISHED_IMAGE_SIZE
    context: int = 16
    horizon: int = 16
    learning_rate: float = 4e-5
    batch_size: int = 32


class DreamerV3(Adapter):
    """In evaluation, each categorical's probabilities replace its sample."""

    version = 1
    uses_reward = True
    gradient_clip = math.inf  # The library's optimizer clips each tensor adaptively.
    presets = {
        "small": _Preset(
            belief_dim=128,
            width=64,
            class_count=4,
            channel_count=4,
            channel_factors=(2, 3, 4),
            image_size=32,
            context=4,
            horizon=1,
            learning_rate=1e-3,
            batch_size=10,
        ),
        "1m": _Preset(belief_dim=512, width=64, class_count=4, channel_count=4),
        "12m": _Preset(belief_dim=2048, width=256, class_count=16, channel_count=16),
        "published": _Preset(belief_dim=8192, width=1024, class_count=64, channel_count=64),
    }

    @dataclass
    class Config(Adapter.Config):
        libraries: ClassVar[tuple[str, ...]] = ("torchrl",)

        size: Literal["small", "1m", "12m", "published"] = "small"  # type: ignore[assignment]
        """The network and its training settings. `published` is the paper's default of 200M."""

        @staticmethod
        def list_checkpoint_files(path: Path) -> list[Path]:
            files = [file for file in (path, *sorted(path.rglob("*"))) if file.is_file()]
            if not files:
                raise UsageError(f"no checkpoint at {path}")
            return files

    def __init__(self, spec: Spec, config: Any = None):
        super().__init__(spec, config)
        self.action_input = make_unit_action_input(spec)
        # `objective` owns these modules, so they are not registered a second time.
        self.parts = _build_parts(spec, self.preset)
        self.objective = _build_objective(self.parts, spec, self.preset)
        self.set_window(self.preset.context, self.preset.horizon)
        if self.checkpoint_path:
            _load_checkpoint(self.checkpoint_path, self.parts)

    def _convert_observations(self, obs: Tensor) -> Tensor:
        if self.spec.pixels:
            size = self.preset.image_size  # Down to half size, plain bilinear skips no pixel.
            return resize_frames(obs, size, antialias=max(obs.shape[2:4]) > 2 * size) / 255
        return obs.flatten(2).float()

    def embed_frames(self, obs: Tensor) -> Tensor:
        """[B, T, *shape] -> [B, T, E]."""
        return self.parts.encoder(self.parts.compress(self._convert_observations(obs)))

    def make_initial_belief(self, embeddings: Tensor) -> Tensor:
        """Return the belief at a window's first frame, as after the library's reset: [B, H]."""
        prior = self.parts.prior
        sizes = prior.num_categoricals * prior.num_classes, prior.rnn_hidden_dim
        zeros = [embeddings.new_zeros(len(embeddings), n) for n in (*sizes, self.spec.action_dim)]
        return prior(*zeros)[2]

    def condition_belief(self, belief: Tensor, embedding: Tensor) -> State:
        """Return the posterior state for `belief` [B, H] and a frame's `embedding` [B, E]."""
        return _get_probabilities(self.parts.posterior(belief, embedding)[0]), belief

    def encode(self, obs: Tensor, actions: Tensor) -> State:
        embeddings = self.embed_frames(obs)
        state = self.condition_belief(self.make_initial_belief(embeddings), embeddings[:, 0])
        for action, embedding in zip(actions.unbind(1), embeddings[:, 1:].unbind(1), strict=True):
            state = self.condition_belief(self.predict(state, action)[1], embedding)
        return state

    def predict(self, z: State, action: Tensor) -> State:
        logits, _, belief = self.parts.prior(*z, self.action_input(action))
        return _get_probabilities(logits), belief

    @torch.inference_mode(False)  # Continuous actions need autograd.
    @torch.no_grad()
    def infer_actions(self, obs: Tensor) -> Tensor:
        return infer_actions(self, self.embed_frames(obs))

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        from tensordict import TensorDict

        assert batch.rewards is not None
        # Each frame is paired with the action and the reward that led to it; the first has none.
        actions = F.pad(self.action_input(batch.actions), (0, 0, 1, 0))
        shape, prior = actions.shape[:2], self.parts.prior
        inputs = {
            "state": actions.new_zeros(*shape, prior.num_categoricals * prior.num_classes),
            "belief": actions.new_zeros(*shape, prior.rnn_hidden_dim),
            "action": actions,
            ("next", "pixels"): self._convert_observations(batch.obs),
            ("next", "reward"): F.pad(batch.rewards, (1, 0))[..., None],
        }
        terms = self.objective(TensorDict(inputs, shape))[0]
        return {name.removeprefix("loss_model_"): term.squeeze() for name, term in terms.items()}

    def make_optimizer(self) -> torch.optim.Optimizer:
        from torchrl.trainers.algorithms import DreamerV3Optimizer

        warmup_steps = min(_MAX_WARMUP_STEPS, self.spec.budget.batches // 20)
        return DreamerV3Optimizer(
            self.parameters(), lr=self.learning_rate, warmup_steps=warmup_steps
        )


def _get_probabilities(logits: Tensor) -> Tensor:
    """Return the mean of the library's sample: [B, categoricals, classes] -> [B, D]."""
    return ((1 - _UNIMIX) * logits.softmax(-1) + _UNIMIX / logits.shape[-1]).flatten(1)


def _build_parts(spec: Spec, preset: _Preset) -> SimpleNamespace:
    from torchrl import modules
    from torchrl.objectives import symexp, symlog

    feature_dim = preset.categorical_count * preset.class_count + preset.belief_dim
    if spec.pixels:
        shape = (spec.observation_space.shape[-1], preset.image_size, preset.image_size)
        channels = {"depth": preset.channel_count, "mults": preset.channel_factors}
        encoder = modules.DreamerV3ImageEncoder(shape[0], **channels)
        decoder = modules.DreamerV3ImageDecoder(feature_dim, shape, **channels)
        embedding_dim, compress, expand = encoder.output_features(shape), _identity, _identity
    else:
        size = get_observation_size(spec)
        encoder = modules.DreamerV3MLP(size, None, num_cells=preset.width)
        decoder = modules.DreamerV3MLP(feature_dim, size, num_cells=preset.width)
        embedding_dim, compress, expand = preset.width, symlog, symexp
    shared = {
        "hidden_dim": preset.width,
        "rnn_hidden_dim": preset.belief_dim,
        "num_categoricals": preset.categorical_count,
        "num_classes": preset.class_count,
        "unimix": _UNIMIX,
    }
    return SimpleNamespace(
        compress=compress,
        encoder=encoder,
        prior=modules.RSSMPriorV3(
            action_dim=spec.action_dim, recurrent_model="block_gru", **shared
        ),
        posterior=modules.RSSMPosteriorV3(obs_embed_dim=embedding_dim, use_rms_norm=True, **shared),
        decoder=decoder,
        expand=expand,
        reward=modules.DreamerV3MLP(
            feature_dim, _REWARD_BIN_COUNT, depth=1, num_cells=preset.width, outscale=0
        ),
    )


def _identity(values: Tensor) -> Tensor:
    return values


def _build_objective(parts: SimpleNamespace, spec: Spec, preset: _Preset) -> Any:
    """Connect `parts` under the keys that the library's rollout and loss read."""
    from tensordict.nn import TensorDictModule, TensorDictSequential
    from torchrl.modules import RSSMRolloutV3
    from torchrl.objectives import DreamerV3ModelLoss

    def prefix_keys(*names: str) -> list[tuple[str, str]]:
        return [("next", name) for name in names]

    def connect(module: Any, inputs: list[str], outputs: list[str]) -> Any:
        return TensorDictModule(module, prefix_keys(*inputs), prefix_keys(*outputs))

    prior_outputs = prefix_keys("prior_logits", "state", "belief")
    world_model = TensorDictSequential(
        connect(parts.compress, ["pixels"], ["compressed"]),
        connect(parts.encoder, ["compressed"], ["encoded_latents"]),
        RSSMRolloutV3(
            TensorDictModule(parts.prior, ["state", "belief", "action"], prior_outputs),
            connect(parts.posterior, ["belief", "encoded_latents"], ["posterior_logits", "state"]),
        ),
        connect(parts.decoder, ["state", "belief"], ["decoded"]),
        connect(parts.expand, ["decoded"], ["reco_pixels"]),
        connect(parts.reward, ["state", "belief"], ["reward_logits"]),
    )
    return DreamerV3ModelLoss(
        world_model,
        # Reconstruction is a sum over pixels, so this keeps its published balance with the KL.
        lambda_reco=(_PUBLISHED_IMAGE_SIZE / preset.image_size) ** 2 if spec.pixels else 1.0,
        kl_mode="separate",
        unimix=_UNIMIX,
        reco_symlog=not spec.pixels,
        num_reward_bins=_REWARD_BIN_COUNT,
    )


def _load_checkpoint(path: Path, parts: SimpleNamespace) -> None:
    from torchrl.checkpoint import Checkpoint, CheckpointError

    components = {name: getattr(parts, name) for name in _CHECKPOINT_COMPONENTS}
    try:
        Checkpoint(**components).load(path, map_location="cpu")
    except (CheckpointError, OSError, RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split())[:400]
        raise UsageError(
            f"cannot load the checkpoint {path}, which needs the components "
            f"{_CHECKPOINT_COMPONENTS} at this size: {cause}"
        ) from error
