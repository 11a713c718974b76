"""The identity of a user's environment: its path, code, arguments and behavior."""

import enum
import functools
import hashlib
import inspect
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import load_env_creator

from adjepa_bench.tasks.adapter import iter_layers
from adjepa_bench.tasks.base import Task
from adjepa_bench.tasks.episodes import Arrays
from adjepa_bench.utils.hashing import hash_json
from adjepa_bench.utils.imports import hash_modules, hash_source, load_module

# Their code is identified by name: results record the versions of the libraries.
_LIBRARIES = {"adjepa_bench", "distractor_envs", "gymnasium", "numpy", "torch"}
_MAX_DEPTH = 12


def compute_identity(task: Task, env: gym.Env[Any, Any], rollout: Arrays, declared: Any) -> str:
    """Return a hash that is the same in every process until the environment changes.

    Args:
        task: A user's task.
        env: An instance of its environment.
        rollout: Its seeded rollout, which reflects configuration files and other untracked inputs.
        declared: Its spaces and other declarations.
    """
    registration = task.get_registration()
    creator: Any = registration.entry_point
    creator = load_env_creator(creator) if isinstance(creator, str) else creator
    module = load_module(task.module_path) if task.module_path else inspect.getmodule(creator)
    path = getattr(module, "__file__", None)
    wrapper_specs = (env.spec or registration).additional_wrappers
    description = {
        "path": path and Path(path).resolve(),
        "module": hash_modules([module]) if module and task.module_path else None,
        "code": [creator, *map(type, iter_layers(env))],
        "kwargs": registration.kwargs | task.env_kwargs,
        "max_episode_steps": registration.max_episode_steps,
        "wrappers": [(wrapper.name, wrapper.kwargs) for wrapper in wrapper_specs],
        "declared": declared,
        "rollout": rollout,
    }
    return hash_json(describe_value(description))


def describe_value(value: Any, ancestors: tuple[int, ...] = ()) -> Any:
    """Return JSON data that identifies `value` by content, and not by address or hash order.

    Args:
        value: Any argument of an environment or a wrapper.
        ancestors: The ids of the objects that contain `value`, to stop at reference cycles.
    """

    def describe(item: Any) -> Any:
        return describe_value(item, (*ancestors, id(value)))

    if isinstance(value, enum.Enum):
        return [type(value).__qualname__, value.name]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if id(value) in ancestors or len(ancestors) > _MAX_DEPTH or isinstance(value, gym.Env):
        return type(value).__qualname__
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, Mapping):
        return sorted(([describe(key), describe(item)] for key, item in value.items()), key=repr)
    if isinstance(value, set | frozenset):
        return sorted(map(describe, value), key=repr)
    if isinstance(value, list | tuple):
        return list(map(describe, value))
    if isinstance(value, functools.partial):
        return describe([value.func, value.args, value.keywords])
    if inspect.ismethod(value):
        return describe([value.__func__, value.__self__])
    if inspect.isfunction(value):
        code, variables = value.__code__, inspect.getclosurevars(value).nonlocals
        body = [code.co_code, code.co_names, code.co_consts]  # Lambdas all have the same name.
        bindings = [value.__defaults__, value.__kwdefaults__, variables]
        return [_describe_code(value), describe(body), describe(bindings)]
    if inspect.isclass(value):
        return _describe_code(value)
    if inspect.ismodule(value) or inspect.isroutine(value) or isinstance(value, np.ufunc):
        return value.__name__
    if hasattr(value, "__array__"):
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        content = array.tolist() if array.dtype == object else array.tobytes()
        return [str(array.dtype), array.shape, describe(content)]
    state = getattr(value, "__dict__", None)
    if isinstance(value, gym.Space):  # Its generator is seeded at random, and only for `sample`.
        state = {name: item for name, item in vars(value).items() if name != "_np_random"}
    text = repr(value) if state is None else ""
    return [_describe_code(type(value)), describe(state), "" if " at 0x" in text else text]


def _describe_code(definition: Any) -> list[str]:
    package = (definition.__module__ or "").partition(".")[0]
    module = sys.modules.get(definition.__module__)
    if package in _LIBRARIES or (package in sys.stdlib_module_names and package != "__main__"):
        return [package, definition.__qualname__]
    has_source = module is not None and str(getattr(module, "__file__", "")).endswith(".py")
    if "<locals>" in definition.__qualname__ and module and has_source:
        return [definition.__qualname__, hash_modules([module])]
    return [definition.__qualname__, hash_source(definition)]
