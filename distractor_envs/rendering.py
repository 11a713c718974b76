"""Offscreen MuJoCo rendering that needs no display and changes no other thread's GL context."""

import ctypes
import importlib
import logging
import os
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np

from distractor_envs.checks import DEFAULT_IMAGE_SIZE, import_extra

BACKGROUND_GEOM_GROUP = 5  # MuJoCo hides this group by default.
MAX_BODY_COPIES = 10

_DM_CONTROL_BACKENDS = ("egl", "osmesa", "glfw", "off")
# Values of MUJOCO_GL that select no specific backend.
_DEFAULT_BACKEND_ALIASES = ("", "1", "true", "on", "enable", "enabled", "glx", "wgl")
_DM_CONTROL_INSTALL_SUFFIX = " && pip install --no-deps -c constraints.txt dm_control"


def _make_gl_error(cause: BaseException) -> Exception:
    return gym.error.DependencyNotInstalled(
        f"MuJoCo cannot render with MUJOCO_GL={os.environ.get('MUJOCO_GL')} ({cause}). On Linux "
        "without a display, unset MUJOCO_GL and install EGL: "
        "apt-get install libegl1 libgl1-mesa-dri libopengl0"
    )


def _get_backend() -> str:
    """Return the backend that MUJOCO_GL selects, which MuJoCo reads case-insensitively."""
    backend = os.environ.get("MUJOCO_GL", "").lower().strip()
    if backend in _DEFAULT_BACKEND_ALIASES:
        return "cgl" if sys.platform == "darwin" else "glfw"
    return backend


def import_suite() -> Any:
    """Import `dm_control.suite`. On Linux, MUJOCO_GL defaults to EGL, which needs no display.

    Raises:
        gymnasium.error.DependencyNotInstalled: If dm_control or the GL backend is unavailable.
    """
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")
        # Mesa's software renderer is slower with worker threads on frames this small.
        os.environ.setdefault("LP_NUM_THREADS", "0")
        _load_triton_before_mesa()
    try:
        import_extra("mujoco", "dmc", _DM_CONTROL_INSTALL_SUFFIX)
        suite = _import_suite_with_supported_backend()
    except (AttributeError, ImportError, OSError, RuntimeError) as error:
        raise _make_gl_error(error) from error
    logging.getLogger("absl").addFilter(_filter_log_record)
    return suite


def _import_suite_with_supported_backend() -> Any:
    """dm_control rejects values of MUJOCO_GL that MuJoCo accepts, such as `cgl` and `EGL`.

    It reads the variable on import and only for its own renderer, which `Camera` does not use.
    """
    backend, original_value = _get_backend(), os.environ.pop("MUJOCO_GL", None)
    try:
        if original_value is not None and backend in _DM_CONTROL_BACKENDS:
            os.environ["MUJOCO_GL"] = backend
        return import_extra("dm_control.suite", "dmc", _DM_CONTROL_INSTALL_SUFFIX)
    finally:
        if original_value is not None:
            os.environ["MUJOCO_GL"] = original_value


def _load_triton_before_mesa() -> None:
    """Mesa exports its LLVM symbols globally, and Triton crashes if it is loaded after that.

    torch's default Linux build includes Triton, and imports it when the first optimizer is created.
    """
    if not hasattr(ctypes.CDLL(None), "LLVMContextCreate"):
        with suppress(ImportError):
            importlib.import_module("triton")


def _filter_log_record(record: logging.LogRecord) -> bool:
    """Drop the warning that MuJoCo logs each time it loads dm_control's cheetah model."""
    return "'settotalmass' is deprecated" not in record.getMessage()


class _GLThread:
    """The process's GL context, on a dedicated thread where it is always current."""

    def __init__(self) -> None:
        self._owner_pid: int | None = None
        self._executor = ThreadPoolExecutor(1, "distractor-envs-gl")
        self._context: Any = None

    def call_function(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(*args)`, evaluated on the GL thread."""
        if self._owner_pid not in (None, os.getpid()):
            raise RuntimeError(
                "this process was forked from one that had already rendered, and GL would hang. "
                "Spawn the workers: make_vec(..., vector_kwargs={'context': 'spawn'})"
            )
        self._owner_pid = os.getpid()
        if self._context is None:
            self._executor.submit(self._create_context).result()
        return self._executor.submit(function, *args).result()

    def _create_context(self) -> None:
        try:
            backend = importlib.import_module(f"mujoco.{_get_backend()}")
            # The size is that of the window, which offscreen framebuffers do not depend on.
            context = backend.GLContext(DEFAULT_IMAGE_SIZE, DEFAULT_IMAGE_SIZE)
            context.make_current()
            _query_renderer_name()  # Some backends fail only on the first GL call.
        except Exception as error:  # Each backend raises its own exception types.
            raise _make_gl_error(error) from error
        self._context = context


def _query_renderer_name() -> str:
    gl = importlib.import_module("OpenGL.GL")
    return gl.glGetString(gl.GL_RENDERER).decode()


_GL_THREAD = _GLThread()
_render_contexts: dict[Any, Any] = {}


def get_renderer_name() -> str:
    """Return the name of the GL driver, on which the exact pixel values depend."""
    return _GL_THREAD.call_function(_query_renderer_name)


class Camera:
    """Renders camera 0 of a MuJoCo model.

    Args:
        model: The `MjModel`. Its offscreen buffer must be at least `image_size` on each side.
        image_size: The height and width of a frame.
        asset_key: Cameras with equal keys and sizes share their uploaded meshes and textures.
        skybox: Whether to draw the skybox. Without it, the background is black.
        background_geoms: Whether to draw the geoms of `BACKGROUND_GEOM_GROUP`.
        reflections: Whether to draw reflections.
    """

    def __init__(
        self,
        model: Any,
        image_size: int,
        asset_key: Any,
        skybox: bool,
        background_geoms: bool,
        reflections: bool,
    ):
        import mujoco

        self._mujoco, self._model, self._context_key = mujoco, model, (asset_key, image_size)
        self._scene = mujoco.MjvScene(model, maxgeom=(1 + MAX_BODY_COPIES) * (model.ngeom + 8))
        self._scene.flags[mujoco.mjtRndFlag.mjRND_SKYBOX] = skybox
        self._scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = reflections
        self._options, self._view = mujoco.MjvOption(), mujoco.MjvCamera()
        self._options.geomgroup[BACKGROUND_GEOM_GROUP] = background_geoms
        self._view.type, self._view.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, 0
        self._viewport = mujoco.MjrRect(0, 0, image_size, image_size)

    def build_scene(self, data: Any) -> Any:
        """Return the `MjvScene` of an `MjData`. The next call overwrites it."""
        categories = self._mujoco.mjtCatBit.mjCAT_ALL
        self._mujoco.mjv_updateScene(
            self._model, data, self._options, None, self._view, categories, self._scene
        )
        return self._scene

    def render_frames(self, scenes: Iterable[Any]) -> np.ndarray:
        """Render each of `scenes`, which the GL thread iterates, to uint8 [N, H, W, 3]."""
        return _GL_THREAD.call_function(self._render_on_gl_thread, scenes)

    def _render_on_gl_thread(self, scenes: Iterable[Any]) -> np.ndarray:
        mujoco, model, viewport = self._mujoco, self._model, self._viewport
        if self._context_key not in _render_contexts:
            font_scale = mujoco.mjtFontScale.mjFONTSCALE_50
            _render_contexts[self._context_key] = mujoco.MjrContext(model, font_scale)
        context = _render_contexts[self._context_key]
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, context)
        frames = []
        for scene in scenes:
            pixels = np.empty((viewport.height, viewport.width, 3), np.uint8)
            mujoco.mjr_render(viewport, scene, context)
            mujoco.mjr_readPixels(pixels, None, viewport, context)
            frames.append(pixels[::-1])  # GL returns the bottom row first.
        return np.array(frames, order="C")
