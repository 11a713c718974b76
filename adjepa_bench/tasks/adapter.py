"""Present a user's environment, with all of its wrappers, in the form that the harness expects."""

import copy
import math
from collections import deque
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import gymnasium as gym
import numpy as np

from adjepa_bench.errors import UsageError
from adjepa_bench.tasks.factors import get_factor_periods, subtract_wrapped
from adjepa_bench.tasks.global_rng import seed_global_rng
from adjepa_bench.tasks.observations import (
    ObservationValidator,
    find_image_axes,
    move_channels_last,
)

Env = gym.Env[Any, Any]
_MUTABLE_TYPES = (list, dict, set, deque, np.ndarray, np.random.Generator, np.random.RandomState)


def iter_layers(env: Env) -> Iterator[Env]:
    """Yield each wrapper from the outermost inward, and then the base environment."""
    yield env
    if isinstance(env, gym.Wrapper):
        yield from iter_layers(env.env)


def get_layers_outside(env: Env, attribute: str) -> list[Env]:
    """Return the layers outside the outermost one that has `attribute`, or else all layers."""
    return list(takewhile(lambda layer: not hasattr(layer, attribute), iter_layers(env)))


def count_repeats(layers: list[Env]) -> int:
    """Return the number of inner steps that `layers` take for each outer step."""
    return math.prod(map(_get_repeat_count, layers))


def _get_repeat_count(layer: Env) -> int:
    if isinstance(layer, gym.wrappers.RepeatAction):
        return layer.num_repeats
    return layer._skip if isinstance(layer, gym.wrappers.MaxAndSkipObservation) else 1


def translate_plans(layers: list[Env], plans: Any) -> np.ndarray:
    """Return the actions that `layers` would pass inward, without changing their state.

    Args:
        layers: Consecutive wrappers, outermost first.
        plans: Outer actions [P, H, ...].

    Returns:
        Inner actions [P, H * count_repeats(layers), ...].
    """
    if not any(isinstance(layer, gym.ActionWrapper) for layer in layers):
        return np.repeat(plans, count_repeats(layers), axis=1)
    bit_generator = layers[0].np_random.bit_generator  # StickyAction samples from it.
    rng_state, translated = bit_generator.state, []
    for plan in np.array(plans):
        for layer in layers:
            if isinstance(layer, gym.ActionWrapper):
                wrapper = _copy_wrapper(layer)
                plan = [copy.copy(wrapper.action(action)) for action in plan]
            elif (count := _get_repeat_count(layer)) > 1:
                plan = list(np.repeat(plan, count, axis=0))
        bit_generator.state = rng_state
        translated.append(plan)
    return np.array(translated)


def _copy_wrapper(wrapper: Any) -> Any:
    """Copy a wrapper's own state, such as a queue of delayed actions, and share its environment."""
    clone = copy.copy(wrapper)
    for name, value in vars(wrapper).items():
        if isinstance(value, _MUTABLE_TYPES) and name != "_saved_kwargs":
            setattr(clone, name, copy.deepcopy(value))
    return clone


class EnvAdapter(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """The outermost wrapper of every user's environment.

    - Images become uint8 [H, W, C].
    - `counterfactual` and `foresee` take the outermost actions.
    - Under an action-repeat wrapper, each delta spans the whole outer step.
    - `reset(seed=...)` also seeds `random` and `np.random`.
    """

    def __init__(self, env: Env):
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)
        layers = list(iter_layers(env))
        self.repeat_count = count_repeats(layers)
        self._factors: dict[str, np.ndarray] = {}

        space: Any = env.observation_space
        self._image_axes = axes = find_image_axes(space)
        if axes:
            self._validator = ObservationValidator(space)
            low, high = move_channels_last(space.low, axes), move_channels_last(space.high, axes)
            self.observation_space = gym.spaces.Box(low, high, dtype=np.uint8)

        # ClipAction declares an unbounded space, from which no policy can sample uniformly.
        for layer in layers:
            if (
                isinstance(layer, gym.wrappers.ClipAction)
                and layer.action_space is env.action_space
            ):
                self.action_space = layer.env.action_space

        for name in ("counterfactual", "foresee"):
            if env.has_wrapper_attr(name):
                setattr(self, name, getattr(self, f"_{name}"))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            seed_global_rng(seed)
        self._factors = {}
        observation, info = self.env.reset(seed=seed, options=options)
        return self._convert_observation(observation), self._convert_info(info)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        observation, info = self._convert_observation(observation), self._convert_info(info)
        return observation, reward, terminated, truncated, info

    def _convert_observation(self, observation: Any) -> Any:
        if not self._image_axes:
            return observation
        return move_channels_last(self._validator.validate([observation])[0], self._image_axes)

    def _convert_info(self, info: dict[str, Any]) -> dict[str, Any]:
        if self.repeat_count == 1:
            return info
        deltas = {f"delta_{name}": self._subtract(name, info[name]) for name in self._factors}
        self._factors = {n: np.array(info[n]) for n in ("controllable", "nuisance") if n in info}
        return info | deltas

    def _subtract(self, name: str, values: Any) -> np.ndarray:
        periods = get_factor_periods(self.env, self._factors)[name]
        return subtract_wrapped(values, self._factors[name], periods)

    def _counterfactual(self, actions: Any) -> Any:
        layers, plans = get_layers_outside(self.env, "counterfactual"), np.array(actions)[:, None]
        if count_repeats(layers) == 1:
            return self.env.get_wrapper_attr("counterfactual")(translate_plans(layers, plans)[:, 0])
        if not self.env.has_wrapper_attr("foresee"):
            raise UsageError(
                f"a wrapper repeats each action {count_repeats(layers)} times, but counterfactual "
                "covers one inner step. Define foresee(plans) too"
            )
        return self._subtract("controllable", self._foresee(plans)[:, 0])

    def _foresee(self, plans: Any) -> Any:
        layers = get_layers_outside(self.env, "foresee")
        paths = np.asarray(self.env.get_wrapper_attr("foresee")(translate_plans(layers, plans)))
        count = count_repeats(layers)
        return paths if count == 1 else paths[:, count - 1 :: count]
