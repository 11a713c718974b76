"""Gymnasium environments that report their controllable and nuisance factors.

Importing this package registers the ids. It imports neither torch nor a simulator.
"""

from distractor_envs import atari, dmc, four_rooms, freeway, synthetic
from distractor_envs.base import FactorEnv, Snapshot
from distractor_envs.registration import FAMILIES, register_family

__all__ = ["FAMILIES", "IDS", "FactorEnv", "Snapshot", "register_family"]

register_family(
    "fourrooms", four_rooms.KWARGS_BY_ID, four_rooms.FourRoomsEnv, four_rooms.FourRoomsVectorEnv
)
register_family(
    "synthetic", synthetic.KWARGS_BY_ID, synthetic.SyntheticEnv, synthetic.SyntheticVectorEnv
)
register_family("dmc", dmc.KWARGS_BY_ID, dmc.DMCEnv, dmc.DMCVectorEnv)
register_family("freeway", freeway.KWARGS_BY_ID, freeway.FreewayEnv)
register_family("atari", atari.KWARGS_BY_ID, atari.AtariEnv)

IDS = tuple(env_id for env_ids in FAMILIES.values() for env_id in env_ids)
