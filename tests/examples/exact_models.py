"""Hand-written models that know an environment's rules, so their scores are known."""

from dataclasses import dataclass

import torch
from torch.nn import functional as F

from adjepa_bench import WorldModel
from distractor_envs.four_rooms import LAYOUT
from distractor_envs.synthetic import Synthetic

MOVES = torch.tensor([(-1, 0), (1, 0), (0, -1), (0, 1), (0, 0)])
POSITIONS = torch.cartesian_prod(torch.arange(13), torch.arange(13)).float()
WALLS = torch.tensor([[mark == "#" for mark in line] for line in LAYOUT.split()])


class Exact(WorldModel):
    """FourRooms. Its state is the agent's position, a row of distractors, and optional extras."""

    @dataclass
    class Config:
        scale: float = 1.0
        leaky: bool = False
        distractors: bool = True  # whether the features include them
        one_hot: bool = False  # the position's encoding in the features
        action_count: int = 0  # the last actions, appended to the features
        noise_count: int = 0  # pseudo-random features, drawn anew at each step
        tile_count: int = 0  # repeats the features to [tile_count, 384]
        inverted: bool = False  # it takes each move for the opposite one

    def __init__(self, spec, config=None):
        super().__init__(spec, config)
        self.context = 1 + self.config.action_count
        generator = torch.Generator().manual_seed(0)
        self.register_buffer("hash", torch.randint(997, (676,), generator=generator).float())
        self.register_buffer(
            "noise", torch.randn(9973, self.config.noise_count, generator=generator)
        )
        for name, value in {"moves": MOVES, "positions": POSITIONS, "walls": WALLS}.items():
            self.register_buffer(name, value.clone())

    def encode(self, obs, actions):
        planes = obs[:, -1].flatten(2).float()
        return {
            "position": planes[:, 1] @ self.positions,
            "field": planes[:, 3, :13],
            "actions": self.spec.action_vectors(actions),
            "key": planes.flatten(1) @ self.hash % 9973,
        }

    def predict(self, z, action):
        position = z["position"].long()
        target = position + self.moves[action] * (-1 if self.config.inverted else 1)
        field = z["field"].roll(1, 1)
        if self.config.leaky:  # distractors times the action, with a mean of zero over actions
            field = field + 3 * (field - 30 / 169) * (action[:, None] - 2)
        log = torch.cat([z["actions"], self.spec.action_vectors(action)[:, None]], dim=1)
        return {
            "key": (31 * z["key"] + 1 + action) % 9973,
            "position": position.where(self.walls[*target.T, None], target).float(),
            "field": field,
            "actions": log[:, 1:],
        }

    def get_features(self, state):
        config, position = self.config, state["position"]
        if config.one_hot:
            position = F.one_hot(position.long(), 13).flatten(1).float()
        field = state["field"][:, : 13 * config.distractors]
        parts = position, field, state["actions"].flatten(1), self.noise[state["key"].long()]
        features = config.scale * torch.cat(parts, dim=1)
        if config.tile_count:
            token = features.repeat(1, -(-384 // features.shape[1]))[:, :384]
            return token[:, None].expand(-1, config.tile_count, -1)
        return features


class LinearSynthetic(WorldModel):
    """The generator with linear mixing and 16 nuisance factors. It inverts the mixing."""

    @dataclass
    class Config:
        step: float = 0.3  # the true value

    def __init__(self, spec, config=None):
        super().__init__(spec, config)
        self.register_buffer("unmixing", torch.tensor(Synthetic().layers[0][:2].T).float())

    def encode(self, obs, actions):
        return obs[:, -1] @ self.unmixing

    def predict(self, z, action):
        return (z + self.config.step * action).clamp(-1, 1)
