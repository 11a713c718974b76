"""The leaderboard's pictures of the tasks. They are stored, so that a page needs no simulator.

`python -m adjepa_bench.report.pictures` records those that are missing.
"""

import base64
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
from PIL import Image

from adjepa_bench.leaderboard.standings import BENCHMARK_SUITES
from adjepa_bench.tasks.registry import SUITES, TASKS, get_task

_DIRECTORY = Path(__file__).with_name("task_pictures")
_STEP_COUNT = 12


def read_pictures() -> dict[str, dict[str, str]]:
    """Return a data URL of each task's picture, by suite and task."""
    return {
        suite: {
            task_id: "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
            for task_id in SUITES[suite]
            if (path := _DIRECTORY / f"{task_id}.png").exists()
        }
        for suite in BENCHMARK_SUITES
    }


def render_picture(task_id: str) -> Image.Image:
    """Return the frame after a few seeded random actions."""
    task = TASKS[task_id] if TASKS[task_id].pixels else get_task(task_id, render_mode="rgb_array")
    with closing(task.make_env("test")) as env:
        env.reset(seed=zlib.crc32(task_id.encode()))  # Related tasks then look different.
        env.action_space.seed(0)
        for _ in range(_STEP_COUNT):
            observation, *_ = env.step(env.action_space.sample())
        return Image.fromarray(np.asarray(observation if task.pixels else env.render()).squeeze())


if __name__ == "__main__":
    _DIRECTORY.mkdir(exist_ok=True)
    for missing_id in (task_id for suite in BENCHMARK_SUITES for task_id in SUITES[suite]):
        if not (picture_path := _DIRECTORY / f"{missing_id}.png").exists():
            render_picture(missing_id).save(picture_path, optimize=True)
            print(f"Wrote {picture_path}")
