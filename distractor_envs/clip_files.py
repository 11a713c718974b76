"""Find the clips in a directory, and the clips that must be in the same split."""

import mimetypes
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".jp2", ".ppm", ".pgm", ".pnm"}
)
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".avi", ".mov", ".mkv", ".webm", ".mpg", ".mpeg"}
    | {".wmv", ".flv", ".3gp", ".mts", ".m2ts", ".ogv", ".gif"}
)
# Hidden entries, and what file managers and NAS systems create for thumbnails and deleted files.
_IGNORED_DIRECTORY = re.compile(
    r"\..*|@eadir|@__thumb|__macosx|_?thumb(nail)?s?|[#@$]recycle(\.bin)?", re.IGNORECASE
)
_THUMBNAIL_STEM = re.compile(r"cover|folder|poster|thumb(nail)?", re.IGNORECASE)
_FRAMES_AFFIX = re.compile(r"^(frames|images)([-_. ]|$)|[-_. ](frames|images)$", re.IGNORECASE)
_DAVIS_FRAMES = "JPEGImages"
_DAVIS_RESOLUTIONS = ("480p", "1080p", "Full-Resolution")  # in order of preference


def find_clips(directory: Path) -> dict[Path, list[Path]]:
    """Map each video file, and each subdirectory of images, to its files in natural order."""
    paths = sorted(_list_files(directory), key=_get_natural_sort_key)
    video_stems = {path.with_suffix("") for path in paths if is_video(path)}
    clips, unsupported = defaultdict(list), []
    for path in paths:
        if is_video(path):
            clips[path].append(path)
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            is_thumbnail = _THUMBNAIL_STEM.fullmatch(path.stem) or (
                _remove_video_suffix(path.with_suffix("")) in video_stems
            )
            if path.parent != directory and not is_thumbnail:
                clips[path.parent].append(path)
        elif (mimetypes.guess_type(path)[0] or "").startswith(("image/", "video/")):
            unsupported.append(path)
    if unsupported:
        warnings.warn(
            f"video_dir: skipped {len(unsupported)} file(s) in unsupported formats, such as "
            f"{unsupported[0]}. Convert them to MP4 or PNG to use them",
            stacklevel=2,
        )
    return dict(clips)


def is_video(path: Path) -> bool:
    """Return whether the file `path` has the suffix of a supported video format."""
    return path.suffix.lower() in VIDEO_SUFFIXES


def find_same_footage(clips: dict[Path, list[Path]]) -> Iterator[tuple[Path, Path]]:
    """Yield pairs of clips whose paths show that one was converted or extracted from the other."""
    videos_by_stem, videos_by_parent = defaultdict(list), defaultdict(list)
    for path, files in clips.items():
        if files == [path]:
            videos_by_stem[path.stem].append(path)
            videos_by_parent[path.parent].append(path)
    for path, files in clips.items():
        if files == [path]:  # a.mp4 and a.mov
            sources = [video for video in videos_by_stem[path.stem] if video.parent == path.parent]
        else:  # a/, a_frames/ or a.mp4.frames/, and a.mp4: beside it, or else in any directory
            stem = _remove_video_suffix(Path(_FRAMES_AFFIX.sub("", path.name))).name
            namesakes = videos_by_stem.get(stem or path.parent.name, [])
            sources = [video for video in namesakes if video.parent == path.parent] or namesakes
            # a/1.jpg or a/frames/1.jpg, and the only video in a/
            if len(neighbors := videos_by_parent[path if stem else path.parent]) == 1:
                sources = neighbors
        yield from ((path, source) for source in sources)


def find_davis_validation_clips(clips: dict[Path, list[Path]]) -> set[Path]:
    """Return the clips that the validation list of their DAVIS release names."""
    read_names = cache(_read_davis_validation_names)
    # A DAVIS clip is ROOT/JPEGImages/RESOLUTION/NAME.
    return {path for path in clips if any(path.name in read_names(p) for p in path.parents[:3])}


def _read_davis_validation_names(root: Path) -> set[str]:
    # DAVIS 2017 and later list a clip name on each line, in a directory named after the year.
    if lists := sorted(root.glob("ImageSets/20*/val.txt")):
        return set(lists[-1].read_text("utf-8-sig").split())
    # DAVIS 2016 lists the paths of a frame and its mask, in a directory named after the resolution.
    if lists := sorted(root.glob("ImageSets/*p/val.txt")):
        return {Path(entry).parent.name for entry in lists[-1].read_text("utf-8-sig").split()}
    return set()


def _list_files(directory: Path) -> Iterator[Path]:
    visited = set()  # A symbolic link can lead to a directory twice, or form a cycle.
    for parent, subdirectories, names in directory.walk(
        on_error=_warn_skipped, follow_symlinks=True
    ):
        if (resolved := parent.resolve()) in visited:
            subdirectories.clear()
            continue
        visited.add(resolved)
        # DAVIS stores masks beside its frames, and each clip at up to two resolutions.
        resolutions = [name for name in _DAVIS_RESOLUTIONS if name in subdirectories]
        if _DAVIS_FRAMES in subdirectories:
            subdirectories[:] = [_DAVIS_FRAMES]
        elif parent.name == _DAVIS_FRAMES and resolutions:
            subdirectories[:] = resolutions[:1]
        else:
            subdirectories[:] = sorted(
                name for name in subdirectories if not _IGNORED_DIRECTORY.fullmatch(name)
            )
            yield from (parent / name for name in names if not name.startswith("."))


def _warn_skipped(error: OSError) -> None:
    warnings.warn(f"video_dir: skipped {error.filename}: {error.strerror}", stacklevel=2)


def _remove_video_suffix(path: Path) -> Path:
    return path.with_suffix("") if is_video(path) else path


def _get_natural_sort_key(path: Path) -> list[Any]:
    """Sort `2.jpg` before `10.jpg`."""
    parts = re.split(r"(\d+)", path.as_posix())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
