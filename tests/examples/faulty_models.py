"""Models of `Synthetic-Linear-dw16-v0` that each have one known fault."""

import torch

from adjepa_bench import WorldModel
from distractor_envs.synthetic import DIRECTIONS, Synthetic


class Faultless(WorldModel):
    """Its state is the agent's position, which it unmixes and moves by the true rule."""

    factor_columns = (0, 1)  # The other 16 are the distractors.
    step = 0.3

    def __init__(self, spec, config=None):
        super().__init__(spec, config)
        unmixing = Synthetic().layers[0][list(self.factor_columns)].T
        self.register_buffer("unmixing", torch.tensor(unmixing).float())
        self.register_buffer("directions", torch.tensor(DIRECTIONS).float())

    def encode(self, obs, actions):
        return obs[:, -1] @ self.unmixing

    def predict(self, z, action):
        return (z + self.step * self.directions[action, : z.shape[1]]).clamp(-1, 1)


class Constant(Faultless):
    def encode(self, obs, actions):
        return torch.ones(len(obs), 2)


class DistractorsOnly(Faultless):
    factor_columns = (2, 3)


class NearlyConstant(DistractorsOnly):
    """A linear probe still finds the distractors in what little varies."""

    def encode(self, obs, actions):
        return 0.5 + 1e-3 * super().encode(obs, actions)


class ScrambledDistractors(DistractorsOnly):
    """No linear probe finds the distractors in its features."""

    def encode(self, obs, actions):
        return (40 * super().encode(obs, actions)).cos()


class IgnoresActions(Faultless):
    step = 0.0


class Inverted(Faultless):
    step = -0.3


class DoubledSteps(Faultless):
    """Its error is as large as the true effect, so `effect_1` is near 0, as if it did not move."""

    def encode(self, obs, actions):
        position = super().encode(obs, actions)
        return position, position

    def predict(self, z, action):
        position = super().predict(z[0], action)
        return position, 2 * position - z[0]

    def get_features(self, state):
        return state[1]


class ShortSteps(Faultless):
    step = 0.12


class Drifting(Faultless):
    """Exact for one step, after which an error grows with each further step."""

    def encode(self, obs, actions):
        return {"position": super().encode(obs, actions), "age": torch.zeros(len(obs), 1)}

    def predict(self, z, action):
        position = super().predict(z["position"], action) + 0.05 * z["age"]
        return {"position": position.clamp(-1, 1), "age": z["age"] + 1}

    def get_features(self, state):
        return state["position"]


class SeesOneFactor(Faultless):
    factor_columns = (0,)
