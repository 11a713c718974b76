"""Render a task as a PNG or a GIF: clean beside distracted, under the same actions."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from adjepa_bench.errors import UsageError
from adjepa_bench.tasks.base import Task
from adjepa_bench.tasks.inspection import inspect_environment
from adjepa_bench.tasks.registry import get_task
from adjepa_bench.utils.files import open_atomic, require_new_path

MAX_STEPS = 1000
_PANEL_SIZE, _CAPTION_HEIGHT, _PANEL_GAP = 192, 14, 4
_FRAME_MILLISECONDS = 120


def show(task: Task, out: Path, seed: int, steps: int) -> None:
    """Write an image of one episode beside its clean variant, or else beside its twin.

    Args:
        task: The task. One without image observations must support `render_mode="rgb_array"`.
        out: A new file: a `.gif` of every step, or a `.png` of the last.
        seed: Selects the episode and the actions.
        steps: The number of actions.

    Raises:
        UsageError: An argument is invalid, `out` exists, or the task cannot be rendered.
    """
    if out.suffix.lower() not in (".gif", ".png"):
        raise UsageError(f"the image's name must end in .gif or .png, not {out.name!r}")
    if not 0 <= steps <= MAX_STEPS:
        raise UsageError(f"steps must be from 0 to {MAX_STEPS}, not {steps}")
    path = require_new_path(out)
    if not task.pixels:
        if not task.is_builtin:
            _check_render_mode(task)
        task = get_task(task, render_mode="rgb_array")
    env_metadata = inspect_environment(task)

    panels = [(task.id.removesuffix("-v0"), _record_frames(task, seed, steps))]
    if task.clean_kwargs:
        panels.insert(
            0, ("clean", _record_frames(get_task(task, **task.clean_kwargs), seed, steps))
        )
    elif env_metadata.has_twins:
        twin_frames = _record_frames(task, seed, steps, {"nuisance_seed": seed})
        panels.insert(0, ("twin: other distractors", twin_frames))
    captions, frame_lists = zip(*panels, strict=True)
    images = [_compose_panels(captions, frames) for frames in zip(*frame_lists, strict=False)]

    with open_atomic(path) as file:
        if out.suffix.lower() == ".png":
            images[-1].save(file, "PNG")
        else:
            timing = {"duration": _FRAME_MILLISECONDS, "loop": 0}
            images[0].save(file, "GIF", save_all=True, append_images=images[1:], **timing)


def _check_render_mode(task: Task) -> None:
    with closing(task.make_env("test")) as env:
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            raise UsageError(
                f"{task.id} has no image observations, so show needs 'rgb_array' in its "
                "metadata['render_modes']"
            )


def _record_frames(
    task: Task, seed: int, steps: int, options: dict[str, Any] | None = None
) -> list[Image.Image]:
    frames = []
    with closing(task.make_env("test")) as env:
        observation, has_ended = env.reset(seed=seed, options=options)[0], False
        env.action_space.seed(seed)
        while True:
            pixels = np.atleast_3d(observation if task.pixels else np.asarray(env.render()))
            # Of a stack of frames, show the first.
            image = Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0])
            size = (_PANEL_SIZE, _PANEL_SIZE)
            frames.append(image.convert("RGB").resize(size, Image.Resampling.NEAREST))
            if has_ended or len(frames) > steps:
                return frames
            observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
            has_ended = terminated or truncated


def _compose_panels(captions: tuple[str, ...], frames: tuple[Image.Image, ...]) -> Image.Image:
    stride = _PANEL_SIZE + _PANEL_GAP
    size = (len(frames) * stride - _PANEL_GAP, _PANEL_SIZE + _CAPTION_HEIGHT)
    image = Image.new("RGB", size, "white")
    for index, (caption, frame) in enumerate(zip(captions, frames, strict=True)):
        image.paste(frame, (index * stride, _CAPTION_HEIGHT))
        ImageDraw.Draw(image).text((index * stride + 2, 1), caption, fill="black")
    return image
