"""Register a family of environment ids with Gymnasium."""

from typing import Any

import gymnasium as gym

FAMILIES: dict[str, tuple[str, ...]] = {}


def register_family(
    name: str,
    kwargs_by_id: dict[str, dict[str, Any]],
    env_class: type[gym.Env[Any, Any]],
    vector_env_class: type[gym.vector.VectorEnv] | None = None,
) -> None:
    """Register each id with Gymnasium, and list the ids under `FAMILIES[name]`.

    Args:
        name: The family's key in `FAMILIES`.
        kwargs_by_id: The constructor arguments of each id.
        env_class: The class that `gym.make` instantiates. It must be importable from its module.
        vector_env_class: The class that `gym.make_vec` instantiates, if the family has one.

    Raises:
        ValueError: If `name` or one of the ids is already registered.
    """
    if name in FAMILIES:
        raise ValueError(f"family {name!r} is already registered")
    if duplicate_ids := sorted(kwargs_by_id.keys() & gym.registry.keys()):
        raise ValueError(f"ids {duplicate_ids} are already registered")
    for env_id, env_kwargs in kwargs_by_id.items():
        # No max_episode_steps: Gymnasium's TimeLimit would keep counting across a restore.
        gym.register(
            env_id,
            entry_point=_get_entry_point(env_class),
            vector_entry_point=_get_entry_point(vector_env_class) if vector_env_class else None,
            kwargs=env_kwargs,
        )
    FAMILIES[name] = tuple(kwargs_by_id)


def _get_entry_point(env_class: type) -> str:
    # A string, because `EnvSpec.to_json` rejects classes.
    return f"{env_class.__module__}:{env_class.__name__}"
