"""TIA: a task model and a distractor model reconstruct the frame. Only one may predict reward."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.func import functional_call

from adjepa_baselines.constraints import NonNegative
from adjepa_baselines.prior_work.reconstruction import (
    ObservationDecoder,
    compute_reconstruction_loss,
    make_target_transform,
    select_decoded_frames,
)
from adjepa_baselines.prior_work.recurrent import (
    EMBEDDING_DIM,
    BatchShare,
    Recurrent,
    compute_kl_loss,
    compute_reward_loss,
    make_reward_head,
)
from adjepa_baselines.prior_work.state_space import StateSpace
from adjepa_bench import Batch, Spec


class TIA(Recurrent):
    """The task model's latent is scored, because TIA's policy reads that one."""

    version = 2
    defaults_by_version = {1: {"batch_share": 0.5}}  # for loading that version's weights
    uses_reward = True

    @dataclass
    class Config(Recurrent.Config):
        batch_share: BatchShare | None = None  # type: ignore[assignment]
        """The fraction of the budget's frames per batch that is used. Default: 0.5 on pixels,
        else 1."""
        kl_weight: NonNegative = 1.0
        reward_weight: NonNegative = 100.0
        adversarial_weight: NonNegative = 1.0
        """The weight of the term that removes reward from the distractor model's latent."""
        distractor_weight: NonNegative = 1.0
        """The weight of the distractor model's reconstruction of the whole frame."""
        centered: bool = False
        """Whether to train centering into the task model's prior."""

    def __init__(self, spec: Spec, config: Any = None):
        super().__init__(spec, config)
        self.distractor = StateSpace(spec, EMBEDDING_DIM, centered=False)
        self.task_decoder = ObservationDecoder(spec, masked=True)
        self.distractor_decoder = ObservationDecoder(spec, masked=True)
        self.whole_decoder, self.targets = ObservationDecoder(spec), make_target_transform(spec)
        self.reward, self.adversary = make_reward_head(), make_reward_head()

    def get_batch_share(self) -> float:
        return float(self.config.batch_share or (0.5 if self.spec.pixels else 1))

    def decode_composite(self, task_z: Tensor, distractor_z: Tensor) -> Tensor:
        """Return the two models' images, mixed by the mask, for latents [N, 230]."""
        task_image, task_logit = self.task_decoder(task_z)
        distractor_image, distractor_logit = self.distractor_decoder(distractor_z)
        # TIA's 1x1 convolution over six linear mask channels is equivalent to this sum.
        mask = (task_logit + distractor_logit).sigmoid()
        return distractor_image + mask * (task_image - distractor_image)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        config, inputs = self.config, (self.embed_frames(batch.obs), batch.actions)
        task, task_posterior, task_prior = self.dynamics.filter_transitions(*inputs)
        distractor, posterior, prior = self.distractor.filter_transitions(*inputs)
        task_kl = compute_kl_loss(task_posterior, task_prior, batch)

        obs, task_z, distractor_z = select_decoded_frames(self.spec, batch, task, distractor)
        target = self.targets(obs)
        whole_loss = compute_reconstruction_loss(self.whole_decoder(distractor_z)[0], target)

        frozen = {name: value.detach() for name, value in self.adversary.named_parameters()}
        frozen_prediction = functional_call(self.adversary, frozen, distractor)
        return {
            "joint": compute_reconstruction_loss(
                self.decode_composite(task_z, distractor_z), target
            ),
            "distractor": config.distractor_weight * whole_loss,
            "kl": config.kl_weight * (task_kl + compute_kl_loss(posterior, prior, batch)),
            "reward": config.reward_weight * compute_reward_loss(self.reward(task), batch),
            "adversarial": -config.adversarial_weight
            * compute_reward_loss(frozen_prediction, batch),
            "adversary": compute_reward_loss(self.adversary(distractor.detach()), batch),
        }
