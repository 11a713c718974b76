"""The table of Atari games: where each keeps its factors in RAM, and how an episode starts."""

from collections.abc import Sequence
from dataclasses import dataclass, field

StartValues = dict[int, Sequence[int]]  # the values from which each RAM address is drawn


@dataclass(frozen=True)
class Game:
    """What `AtariEnv` needs to know about a game. Addresses are zero-based indices into its RAM.

    Attributes:
        id_name: The game's part of an environment id.
        action_count: The size of its minimal action set.
        playfield: The screen rows and columns that an observation shows. They omit the score.
        controllable: The address of each controllable factor, by name.
        nuisance: The address of each nuisance factor, by name.
        nuisance_start: The RAM that the nuisance key sets on reset. The games are
            deterministic, so every episode would otherwise show the same distractors.
        controllable_start: The RAM that the controllable key sets on reset.
        other_info: The addresses of each further `info` vector.
        factor_periods: As on `FactorEnv`.
        max_frames: The length of a game's clock, or else the usual limit of 30 minutes.
        intro_frames: The frames to skip before play begins.
        flickers: Whether some sprites are drawn only on every second frame.
    """

    id_name: str
    action_count: int
    playfield: tuple[slice, slice]
    controllable: dict[str, int]
    nuisance: dict[str, int]
    nuisance_start: StartValues
    controllable_start: StartValues = field(default_factory=dict)
    other_info: dict[str, tuple[int, ...]] = field(default_factory=dict)
    factor_periods: dict[str, int] = field(default_factory=dict)
    max_frames: int = 108_000
    intro_frames: int = 0
    flickers: bool = False


_ROAD_WIDTH, _CAR_ADDRESSES = 160, range(108, 118)  # from the bottom lane up

# Keys are ale-py's ROM names.
GAMES = {
    "freeway": Game(
        "Freeway",
        action_count=3,
        playfield=(slice(13, 205), slice(None)),
        controllable={"chicken_height": 14},
        nuisance={f"car_{lane}_x": address for lane, address in enumerate(_CAR_ADDRESSES)},
        nuisance_start=dict.fromkeys(_CAR_ADDRESSES, range(_ROAD_WIDTH)),
        other_info={"stun": (106,)},
        # Reaching height 178 scores and moves the chicken back to 6.
        factor_periods={"controllable": 172, "nuisance": _ROAD_WIDTH},
        max_frames=8192,
    ),
    "pong": Game(
        "Pong",
        action_count=6,
        playfield=(slice(34, 194), slice(None)),
        controllable={"paddle_y": 51},
        nuisance={"opponent_y": 50, "ball_x": 49, "ball_y": 54},
        # The game copies the opponent's y from 21. The ball's vertical velocity is the signed 56.
        nuisance_start={
            21: range(50, 190, 2),
            49: range(100, 150),
            54: range(60, 190),
            56: (254, 255, 1, 2),
        },
        intro_frames=64,
    ),
    "space_invaders": Game(
        "SpaceInvaders",
        action_count=6,
        playfield=(slice(23, 195), slice(None)),
        controllable={"cannon_x": 28},
        nuisance={
            "formation_x": 26,
            "formation_y": 16,
            "bomb_0_x": 83,
            "bomb_0_y": 81,
            "bomb_1_x": 84,
            "bomb_1_y": 82,
        },
        # 106 is the game's random number generator.
        nuisance_start={26: range(23, 50), 16: (0, 5, 10), 106: range(1, 256)},
        controllable_start={28: range(35, 118, 2)},
        other_info={"laser": (87, 85), "status": (42,), "invader_count": (17,)},
        intro_frames=128,
        flickers=True,
    ),
    "boxing": Game(
        "Boxing",
        action_count=18,
        playfield=(slice(34, 180), slice(28, 132)),
        controllable={"boxer_x": 32, "boxer_y": 34},
        nuisance={"opponent_x": 33, "opponent_y": 35},
        # The boxers start out of reach. 16 is the game's random number generator.
        nuisance_start={33: range(90, 110), 35: range(3, 88), 16: range(1, 256)},
        controllable_start={32: range(30, 66), 34: range(3, 88)},
        other_info={"fists": (55, 57), "opponent_fists": (59, 61)},
        max_frames=7140,
        intro_frames=1,
    ),
}
