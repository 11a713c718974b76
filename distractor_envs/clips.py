"""Background clips, read from a directory or generated, in disjoint train and test splits."""

import hashlib
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from distractor_envs import clip_files
from distractor_envs.checks import import_extra, validate_choice

MAX_FRAMES = 300  # of a clip; later frames are not used
_TEST_INTERVAL = 3
_GENERATED_CLIP_COUNT, _GENERATED_FRAME_COUNT, _WAVE_COUNT = 96, 60, 6
_MAX_CACHED_CLIPS, _MAX_CACHED_BYTES = 128, 2**30


@dataclass(frozen=True)
class FileClip:
    """One video file or the images of one directory, with the hash of their contents."""

    files: tuple[Path, ...]
    digest: str


Clip = FileClip | int  # An integer is the seed of a generated clip.


@dataclass(frozen=True)
class ClipSet:
    """The clips of one split. `name` identifies the contents of both splits and holds no path."""

    clips: tuple[Clip, ...]
    name: str


class ClipFrames:
    """Holds a clip's decoded frames while an episode plays it. A copy or pickle omits them.

    The shared cache alone would not do: a vector environment can play more clips than it holds.
    """

    def __init__(self, clip: Clip, shape: tuple[int, ...]):
        self._clip, self._shape = clip, shape

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._clip, self._shape)

    @cached_property
    def array(self) -> np.ndarray:
        """uint8 [frames, H, W, channels]."""
        return _get_cached_loader(self._shape)(self._clip)


def open_clip_set(video_dir: str | os.PathLike[str] | None, split: str) -> ClipSet:
    """Return the clips of the `"train"` or the `"test"` split.

    Raises:
        ValueError: If `video_dir` is not a directory, or has an unreadable file or too few clips.
    """
    is_test = validate_choice("video_split", split, ("train", "test")) == "test"
    if video_dir is None:
        seeds = range(_GENERATED_CLIP_COUNT)
        return ClipSet(tuple(s for s in seeds if (s % _TEST_INTERVAL == 1) == is_test), "generated")

    directory = Path(video_dir).expanduser().resolve()
    if not directory.is_dir():
        raise ValueError(f"video_dir {directory} is not a directory")
    files_by_path = clip_files.find_clips(directory)
    clips = {
        path: FileClip(used_files := tuple(files[:MAX_FRAMES]), _hash_files(used_files))
        for path, files in files_by_path.items()
    }
    groups = _group_clips(directory, files_by_path, clips)
    validation_paths = clip_files.find_davis_validation_clips(files_by_path)
    test_groups = [group for group in groups if validation_paths & group]
    if not 0 < len(test_groups) < len(groups):
        test_groups = groups[1::_TEST_INTERVAL]
    test_paths = set().union(*test_groups)
    contents = [(clip.digest, path in test_paths) for path, clip in clips.items()]
    return ClipSet(
        tuple(clip for path, clip in clips.items() if (path in test_paths) == is_test),
        f"clips-{hashlib.sha256(repr(contents).encode()).hexdigest()[:12]}",
    )


def _group_clips(
    directory: Path, files_by_path: dict[Path, list[Path]], clips: dict[Path, FileClip]
) -> list[set[Path]]:
    """Return at least two groups of clips, such that the same footage is within one group."""
    pairs = list(clip_files.find_same_footage(files_by_path))
    groups = _find_connected_components(clips, pairs)
    if len(groups) < 2:
        raise ValueError(
            f"video_dir {directory} has {len(groups)} distinct clips; the train and test splits "
            "need one each. A clip is a video file or a subdirectory of images"
        )
    path_by_digest = {clip.digest: path for path, clip in clips.items()}
    pairs += [(path, path_by_digest[clip.digest]) for path, clip in clips.items()]
    if len(distinct_groups := _find_connected_components(clips, pairs)) > 1:
        return distinct_groups
    warnings.warn(
        f"all clips in video_dir {directory} are copies of one, so the test split is not held out",
        stacklevel=2,
    )
    return groups


def _find_connected_components(
    paths: Iterable[Path], pairs: list[tuple[Path, Path]]
) -> list[set[Path]]:
    """Return the components of the graph with edges `pairs`, ordered by their first path."""
    components = {path: {path} for path in paths}
    for first, second in pairs:
        if components[first] is not components[second]:
            merged = components[first] | components[second]
            components.update(dict.fromkeys(merged, merged))
    return list({id(component): component for component in components.values()}.values())


def _hash_files(files: tuple[Path, ...]) -> str:
    try:
        versions = tuple((s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, files))
        return _validate_and_hash_files(files, versions)
    except OSError as error:
        raise ValueError(f"cannot read {error.filename}: {error.strerror}") from error


@lru_cache(maxsize=2**16)
def _validate_and_hash_files(files: tuple[Path, ...], versions: Any) -> str:
    """Hash every byte of `files`. `versions` is only a cache key, which changes on an edit."""
    cv2, digest = import_extra("cv2", "video"), hashlib.sha256()
    next(_decode_frames(files))
    for path in files:
        # Decoding every image here would take minutes, so only the header is checked.
        if not clip_files.is_video(path) and not cv2.haveImageReader(str(path)):
            raise _make_decode_error(path)
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _make_decode_error(path: Path) -> ValueError:
    return ValueError(f"cannot read {path} as a video or an image")


def _decode_frames(files: tuple[Path, ...]) -> Iterator[np.ndarray]:
    """Yield BGR frames."""
    cv2 = import_extra("cv2", "video")
    for path in files:
        if clip_files.is_video(path):
            capture = cv2.VideoCapture(str(path))
            frames: Any = (capture.read()[1] for _ in range(MAX_FRAMES))
        else:
            frames = iter([cv2.imread(str(path))])
        if (first_frame := next(frames)) is None:
            raise _make_decode_error(path)
        yield first_frame
        yield from itertools.takewhile(lambda frame: frame is not None, frames)


@cache
def _get_cached_loader(shape: tuple[int, ...]) -> Callable[[Clip], np.ndarray]:
    clip_count = _MAX_CACHED_BYTES // (MAX_FRAMES * int(np.prod(shape)))
    return lru_cache(min(max(clip_count, 1), _MAX_CACHED_CLIPS))(partial(_load_clip, shape=shape))


def _load_clip(clip: Clip, shape: tuple[int, ...]) -> np.ndarray:
    cv2 = import_extra("cv2", "video")
    height, width, channels = shape
    if isinstance(clip, int):
        frames = _generate_frames(clip, height, width)
    elif _hash_files(clip.files) != clip.digest:  # Its frames would get the old `ClipSet.name`.
        raise ValueError(f"the clip of {clip.files[0]} changed after the environment was created")
    else:
        resize = partial(cv2.resize, dsize=(width, height), interpolation=cv2.INTER_AREA)
        frames = (resize(frame)[..., ::-1] for frame in _decode_frames(clip.files))
    if channels == 1:
        frames = (frame.mean(-1, keepdims=True) for frame in frames)
    return np.array([frame.astype(np.uint8) for frame in frames], order="C")


def _generate_frames(seed: int, height: int, width: int) -> Iterator[np.ndarray]:
    """Yield RGB frames of colored plane waves that travel in different directions."""
    rng = np.random.RandomState(seed)
    frequencies = rng.uniform(-1, 1, (3, _WAVE_COUNT)) * [[0.6], [24 / height], [24 / width]]
    phases = rng.uniform(0, 7, _WAVE_COUNT).astype(np.float32)
    colors = rng.normal(0, 30, (_WAVE_COUNT, 3)).astype(np.float32)
    base_color = rng.uniform(70, 170, 3)
    coordinates = np.moveaxis(np.indices((1, height, width), np.float32), 0, -1)[0]  # time, y, x
    for time in range(_GENERATED_FRAME_COUNT):
        coordinates[..., 0] = time
        waves = np.sin(coordinates @ frequencies.astype(np.float32) + phases)
        yield (waves @ colors + base_color).clip(0, 255)
