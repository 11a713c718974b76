import ale_py
import gymnasium as gym
import numpy as np
import pytest

import distractor_envs  # noqa: F401

CHICKEN_COLOR = (252, 252, 84)
CENTER_LINE = {102, 104}  # rows of the same yellow


def test_labels_agree_with_the_sprites():
    env = gym.make("Freeway-RAM-fs4-v0")
    rng, checked_car_count, checked_chicken_count = np.random.default_rng(0), 0, 0
    for seed in range(3):
        info = env.reset(seed=seed)[1]
        for _ in range(100):
            screen = env.unwrapped.ale.getScreenRGB()
            rows = np.flatnonzero((screen[:, 40:56] == CHICKEN_COLOR).all(-1).any(1))
            top = 193 - info["controllable"][0]
            passing = 27 + 16 * (9 - np.flatnonzero(np.abs(info["nuisance"] - 46) < 10))
            # A car can hide the chicken, and one that was hit has another shape.
            if not (info["stun"] or top in CENTER_LINE or (np.abs(passing - top) < 12).any()):
                checked_chicken_count += 1
                assert min(set(rows) - CENTER_LINE) == top
            for lane, x in enumerate(info["nuisance"]):
                if 12 < x < 150 and not 36 < x < 56:  # clear of the edges and the chicken
                    top = 27 + 16 * (9 - lane)
                    strip = screen[top + 2 : top + 8, 8:]
                    drawn = (strip != screen[top + 4, 9 if x > 80 else 158]).any(-1) & (
                        strip != CHICKEN_COLOR
                    ).any(-1)
                    columns = 8 + np.flatnonzero(drawn.any(0))
                    assert abs(columns.min() - (x - 3)) <= 1 and columns.max() - columns.min() == 7
                    checked_car_count += 1
            info = env.step(rng.choice(3, p=[0.2, 0.7, 0.1]))[4]
    assert checked_car_count > 1000 and checked_chicken_count > 100


@pytest.mark.parametrize("size", [32, 64, 84, 224])
def test_each_height_gives_a_distinct_frame(size):
    env = gym.make("Freeway-RAM-fs2-v0", frameskip=1, image_size=size)
    frames = [env.reset(seed=0)[0]] + [env.step(1)[0] for _ in range(6)]
    chicken = np.s_[57 * size // 64 :, 16 * size // 64 : 22 * size // 64]
    assert len({frame[chicken].tobytes() for frame in frames}) == 7


@pytest.mark.parametrize("frameskip", [2, 4, 8])
def test_full_game_has_wrapped_deltas_and_is_truncated(frameskip):
    env = gym.make(f"Freeway-RAM-fs{frameskip}-v0")
    env.reset(seed=0)
    steps = [env.step(1) for _ in range(env.unwrapped.episode_steps)]
    assert sum(step[1] for step in steps) > 10
    assert [step[3] for step in steps] == [False] * (len(steps) - 1) + [True]
    assert not any(step[2] for step in steps) and not env.unwrapped.ale.game_over()
    assert max(abs(step[4]["delta_controllable"][0]) for step in steps) == frameskip
    speeds = np.mean([step[4]["delta_nuisance"] for step in steps], axis=0) / frameskip
    np.testing.assert_allclose(speeds, 1 / np.array([5, 4, 3, 2, 1, -1, -2, -3, -4, -5]), atol=1e-3)


def test_stock_traffic_matches_the_emulator_for_any_seed():
    ale = ale_py.ALEInterface()
    ale.setInt("frame_skip", 4)
    ale.loadROM(ale_py.roms.get_rom_path("freeway"))
    expected = []
    for _ in range(50):
        ale.act(0)
        expected.append(ale.getRAM()[108:118])
    env = gym.make("Freeway-RAM-fs4-v0", stock_traffic=True)
    for seed in range(2):
        infos = [env.reset(seed=seed)[1]] + [env.step(seed)[4] for _ in range(49)]
        assert np.array_equal([info["nuisance"] for info in infos], expected)


def test_restore_is_exact_after_2000_repetitions():
    env = gym.make("Freeway-RAM-fs2-v0")
    env.reset(seed=0)
    snapshot, expected = env.unwrapped.snapshot(), env.step(1)[0]
    for _ in range(2000):
        env.unwrapped.restore(snapshot)
    assert np.array_equal(env.step(1)[0], expected)
