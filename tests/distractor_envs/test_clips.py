"""Which clips a `video_dir` yields, and in which split. Each test clip has its own red level."""

import json
import shutil

import cv2
import gymnasium as gym
import numpy as np
import pytest

from distractor_envs.wrappers import AddVideo

RED_STEP = 25


class DotEnv(gym.Env):
    """A black dot on a white background."""

    observation_space = gym.spaces.Box(0, 255, (24, 32, 3), np.uint8)
    action_space = gym.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        return self.step(0)[0], {}

    def step(self, action):
        frame = np.full(self.observation_space.shape, 255, np.uint8)
        frame[:4, :4] = 0
        return frame, 0.0, False, False, {}


def make_frames(label, count):
    """Return BGR frames whose red encodes `label` and whose blue is the frame index."""
    return [np.full((32, 48, 3), (i, 100, RED_STEP * label), np.uint8) for i in range(count)]


def write_images(directory, label, count=3, suffix=".png"):
    directory.mkdir(parents=True, exist_ok=True)
    for index, frame in enumerate(make_frames(label, count)):
        assert cv2.imwrite(str(directory / f"{index}{suffix}"), frame)


def write_video(path, label):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), 10, (48, 32))
    for frame in make_frames(label, 5):
        writer.write(frame)
    writer.release()


def get_split_labels(video_dir):
    """Return the labels that appear in train episodes and in test episodes."""
    envs = (AddVideo(DotEnv(), video_dir, split) for split in ("train", "test"))
    return [
        {round(env.reset(seed=seed)[0][20, 20, 0] / RED_STEP) for seed in range(40)} for env in envs
    ]


def get_clip_set_name(video_dir):
    return AddVideo(DotEnv(), video_dir).provenance["video"]


def test_clip_plays_forward_and_backward_behind_the_scene(tmp_path):
    write_images(tmp_path / "a", 8, count=12)
    write_images(tmp_path / "b", 1)
    env = AddVideo(DotEnv(), tmp_path)
    env.reset(seed=0)
    steps = [env.step(0) for _ in range(30)]
    frame_indices = [int(frame[20, 20, 2]) for frame, *_ in steps]
    assert set(frame_indices) == set(range(12)) and set(np.abs(np.diff(frame_indices))) == {1}
    frame, *_, info = steps[0]
    assert not frame[:4, :4].any() and frame[20, 20, 0] == 200
    np.testing.assert_allclose(info["nuisance"][:3] * 255, frame[20, 20], atol=1e-3)


@pytest.mark.parametrize(
    ("list_directory", "list_text"),
    [
        ("2017", b"dog\r\n"),
        ("480p", b"/JPEGImages/480p/dog/0.png /Annotations/480p/dog/0.png \n"),
    ],
    ids=["2017", "2016"],
)
@pytest.mark.parametrize(
    "subdirectory",
    ["", "zip", "zip/DAVIS", "zip/DAVIS/JPEGImages", "zip/DAVIS/JPEGImages/480p"],
)
def test_davis_uses_its_validation_list_at_480p(tmp_path, subdirectory, list_directory, list_text):
    root = tmp_path / "zip/DAVIS"
    for label, name in enumerate(["bear", "camel", "dog"]):
        write_images(root / "JPEGImages/480p" / name, label)
        write_images(root / "JPEGImages/1080p" / name, 3 + label)
        write_images(root / "Annotations/480p" / name, 6 + label)
    (root / "ImageSets" / list_directory).mkdir(parents=True)
    (root / "ImageSets" / list_directory / "val.txt").write_bytes(list_text)
    assert get_split_labels(tmp_path / subdirectory) == [{0, 1}, {2}]


def test_every_third_clip_is_a_test_clip_and_other_files_are_ignored(tmp_path):
    for label, name in enumerate(["a.avi", "b é.AVI", "more/c.avi"]):
        write_video(tmp_path / name, label)
    for name in (
        "._a.avi",
        "notes.txt",
        "loose.jpg",
        "more/c.jpg",
        "more/c.avi.png",
        "more/Cover.jpg",
    ):
        (tmp_path / name).write_text("not a clip")
    (tmp_path / "more/cycle").symlink_to(tmp_path)
    assert get_split_labels(tmp_path) == [{0, 2}, {1}]


@pytest.mark.parametrize("name", ["@eaDir/0.png", ".thumbnails", "Thumbs", "@__thumb", "#recycle"])
def test_thumbnail_directories_are_ignored(tmp_path, name):
    for label, clip in enumerate("ab"):
        write_images(tmp_path / clip, label)
        write_images(tmp_path / clip / name, 5 + label)
    assert get_split_labels(tmp_path) == [{0}, {1}]


@pytest.mark.parametrize(
    ("video", "images"),
    [
        ("{}.avi", "{}"),
        ("{}.avi", "{}_frames"),
        ("{}.avi", "{}.avi.frames"),
        ("{}.avi", "{}/frames"),
        ("videos/{}.avi", "frames/{}"),
        ("{}/video.avi", "{}"),
        ("{}/video.avi", "{}/frames"),
        ("{}/video.avi", "{}/video"),
    ],
)
def test_video_and_its_extracted_frames_share_a_split(tmp_path, video, images):
    for label, name in enumerate("abcd"):
        write_video(tmp_path / video.format(name), label)
        write_images(tmp_path / images.format(name), label)
    assert get_split_labels(tmp_path) == [{0, 2, 3}, {1}]


def test_copies_and_conversions_of_a_video_share_a_split(tmp_path):
    for label, name in enumerate(["a.avi", "b.avi", "c.avi"]):
        write_video(tmp_path / name, label)
    shutil.copy(tmp_path / "a.avi", tmp_path / "a (1).avi")
    write_video(tmp_path / "b.mkv", 1)
    assert get_split_labels(tmp_path) == [{0, 2}, {1}]


def test_only_identical_clips_give_a_warning(tmp_path):
    for name in "ab":
        write_images(tmp_path / name, 1)
    with pytest.warns(UserWarning, match="copies of one"):
        AddVideo(DotEnv(), tmp_path)


def test_image_formats_are_read_or_reported(tmp_path):
    for label, suffix in enumerate([".jpg", ".webp", ".tif", ".TIFF", ".ppm"]):
        write_images(tmp_path / str(label), label, suffix=suffix)
    assert get_split_labels(tmp_path) == [{0, 2, 3}, {1, 4}]
    (tmp_path / "0/frame.svg").write_text("<svg/>")
    with pytest.warns(UserWarning, match=r"skipped 1 file.*frame\.svg"):
        AddVideo(DotEnv(), tmp_path)


def test_name_depends_on_every_frame_and_not_on_the_path(tmp_path):
    for label, name in enumerate("ab"):
        write_images(tmp_path / "clips" / name, label, suffix=".bmp")
    name = get_clip_set_name(tmp_path / "clips")
    assert get_clip_set_name(shutil.copytree(tmp_path / "clips", tmp_path / "copy")) == name
    stale_env = AddVideo(DotEnv(), tmp_path / "clips")
    cv2.imwrite(str(tmp_path / "clips/a/2.bmp"), make_frames(9, 1)[0])  # The size is unchanged.
    assert get_clip_set_name(tmp_path / "clips") not in (name, "generated")
    with pytest.raises(ValueError, match="changed after the environment was created"):
        stale_env.reset()
    assert 9 in get_split_labels(tmp_path / "clips")[0]


def test_name_changes_when_a_video_is_replaced(tmp_path):
    for label, name in enumerate(["a.avi", "b.avi"]):
        write_video(tmp_path / name, label)
    name = get_clip_set_name(tmp_path)
    write_video(tmp_path / "a.avi", 2)
    assert get_clip_set_name(tmp_path) not in (name, "generated")


def test_spec_json_holds_video_dir(tmp_path):
    for label, name in enumerate("ab"):
        write_images(tmp_path / name, label)
    spec = AddVideo(gym.make("Freeway-RAM-fs4-v0"), tmp_path).spec
    assert json.loads(spec.to_json())["additional_wrappers"][0]["kwargs"]["video_dir"] == str(
        tmp_path
    )


def test_invalid_video_dir_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="not a directory"):
        AddVideo(DotEnv(), tmp_path / "missing")
    with pytest.raises(ValueError, match="0 distinct clips"):
        gym.make("DMC-CheetahRun-Video-v0", video_dir=tmp_path)
    with pytest.raises(ValueError, match="video_dir is for the video and combined regimes"):
        gym.make("DMC-CheetahRun-Occluded-v0", video_dir=tmp_path)
    write_video(tmp_path / "a.avi", 0)
    write_images(tmp_path / "a", 0)
    with pytest.raises(ValueError, match="1 distinct clips"):
        AddVideo(DotEnv(), tmp_path)
    for name in ("corrupt.mp4", "a/2.png"):
        (tmp_path / name).write_text("corrupt")
        with pytest.raises(ValueError, match=f"cannot read .*{name}"):
            AddVideo(DotEnv(), tmp_path)
        (tmp_path / name).unlink()
