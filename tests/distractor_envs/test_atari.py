"""Each game's labels, checked against the colors of its sprites on the emulator's screen."""

import gymnasium as gym
import numpy as np
import pytest

import distractor_envs  # noqa: F401

INACTIVE_Y = 246


def iter_states(game, step_count, episode_count=2, **env_kwargs):
    """Yield the labels by name, `info` and the screen, under the uniform policy."""
    env = gym.make(f"{game}-RAM-fs4-v0", **env_kwargs).unwrapped
    names = (*env.factor_names["controllable"], *env.factor_names["nuisance"])
    env.action_space.seed(0)
    for seed in range(episode_count):
        info = env.reset(seed=seed)[1]
        for _ in range(step_count):
            values = np.r_[info["controllable"], info["nuisance"]].astype(int)
            yield dict(zip(names, values, strict=True)), info, env.ale.getScreenRGB()
            info = env.step(env.action_space.sample())[4]


def find_pixels(screen, color, top, bottom, left=0, right=160):
    """Return the screen rows and columns of the pixels of `color` inside a rectangle."""
    rows, columns = np.nonzero((screen[top:bottom, left:right] == color).all(axis=-1))
    return rows + top, columns + left


def test_pong_labels_agree_with_the_sprites():
    ball_count = 0
    for labels, _, screen in iter_states("Pong", 60):
        for name, color, offset in (
            ("paddle_y", (92, 186, 92), 14),
            ("opponent_y", (213, 130, 74), 15),
        ):
            rows, _ = find_pixels(screen, color, 34, 194)
            expected_rows = set(range(34, 194)) & set(labels[name] - offset + np.arange(16))
            assert len(set(rows) ^ expected_rows) <= 2  # The game draws two rows at a time.
        rows, columns = find_pixels(screen, 236, 34, 194)
        if labels["ball_y"] == 0:
            assert not len(rows)
        elif 50 < labels["ball_y"] < 200:
            assert columns.min() == labels["ball_x"] - 49
            assert abs(rows.min() - (labels["ball_y"] - 14)) <= 1
            ball_count += 1
    assert ball_count > 50


def test_space_invaders_labels_agree_with_the_sprites():
    cannon_count = bomb_count = 0
    # An odd frameskip shows both of the frames between which the shots flicker.
    for labels, info, screen in iter_states("SpaceInvaders", 60, frameskip=3):
        rows, columns = find_pixels(screen, (134, 134, 29), 23, 185)
        assert columns.min() == labels["formation_x"] - 1
        assert rows.min() == 31 + 2 * labels["formation_y"]
        if not info["status"]:
            left = find_pixels(screen, (50, 132, 50), 185, 195)[1].min()
            assert abs(left - (labels["cannon_x"] - 1)) <= 1  # It moves after it has been drawn.
            cannon_count += 1
        rows, columns = find_pixels(screen, 142, 23, 195)
        for index in range(2):
            x, y = labels[f"bomb_{index}_x"], labels[f"bomb_{index}_y"]
            bomb_count += (
                y != INACTIVE_Y and ((columns == x - 2) & (abs(rows - 2 * y - 8) < 4)).any()
            )
    assert cannon_count > 60 and bomb_count > 25


def test_space_invaders_shows_its_thin_shots_in_every_column_and_frame():
    env = gym.make("SpaceInvaders-RAM-fs4-v0").unwrapped
    for cannon_x, skipped_frame_count in np.ndindex(5, 2):  # Resizing repeats every five columns.
        env.reset(seed=3)
        env.ale.setRAM(28, 56 + cannon_x)  # between two shields
        for _ in range(skipped_frame_count):
            env.ale.act(0)
        frame, *_, info = [env.step(1) for _ in range(3)][-1]
        x, y = info["laser"].astype(int)
        row, column = (2 * y + 8 - 23) * 64 // 172, (x - 2) * 64 // 160
        assert y != INACTIVE_Y and frame[row, column - 1 : column + 2].max() > 10


def test_boxing_labels_agree_with_the_sprites():
    errors = []
    for labels, _, screen in iter_states("Boxing", 60):
        for name, color, head_offset in (("boxer", 214, 11.5), ("opponent", 0, 9.5)):
            rows, columns = find_pixels(screen, color, 36, 177, 32, 128)
            x, y = labels[f"{name}_x"] + head_offset, labels[f"{name}_y"] + 60.5
            head_x, center_y = np.median(columns[rows == int(y)]), (rows.min() + rows.max()) / 2
            errors.append(max(abs(head_x - x), abs(center_y - y)))
    # A boxer that is hit has a flatter head, and moves after it has been drawn.
    assert np.quantile(errors, 0.95) <= 1 and max(errors) <= 5


@pytest.mark.parametrize(
    ("game", "moved_actions"),
    [("Pong", [2, 3]), ("SpaceInvaders", [2, 3]), ("Boxing", [2, 3, 4, 5])],
)
def test_twins_start_alike_and_one_action_moves_only_the_agent(game, moved_actions):
    env, starts = gym.make(f"{game}-RAM-fs4-v0").unwrapped, set()
    for seed in range(8):
        twin_info = env.reset(seed=seed, options={"nuisance_seed": seed})[1]
        info, snapshot = env.reset(seed=seed)[1], env.snapshot()
        assert np.array_equal(info["controllable"], twin_info["controllable"])
        starts |= {info["nuisance"].tobytes(), twin_info["nuisance"].tobytes()}
        outcomes = []
        for action in moved_actions:
            outcomes.append(env.step(action)[4])
            env.restore(snapshot)
        assert len({outcome["controllable"].tobytes() for outcome in outcomes}) == len(
            moved_actions
        )
        assert len({outcome["nuisance"].tobytes() for outcome in outcomes}) == 1
    assert len(starts) >= 15


def test_game_over_terminates_and_restore_resumes_the_game():
    env = gym.make("Pong-RAM-fs4-v0").unwrapped
    env.reset(seed=0)
    env.ale.setRAM(13, 20)  # the opponent's score
    snapshot, steps = env.snapshot(), [env.step(2)]
    while not steps[-1][2]:
        steps.append(env.step(2))
        assert len(steps) < 200
    assert steps[-1][1] == -1 and not steps[-1][3]
    env.restore(snapshot)
    path = env.foresee([[2] * len(steps)] * 2)
    assert np.array_equal(path, [[step[4]["controllable"] for step in steps]] * 2)
    assert not env.step(2)[2]
