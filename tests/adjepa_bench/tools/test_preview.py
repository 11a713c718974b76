from pathlib import Path

import numpy as np
import pytest
from PIL import Image

DISTRACTOR_COLOR = (90, 150, 230)


def test_left_panel_has_no_distractors(cli):
    assert cli("show", "FourRooms-Distract-n30-v0", "--out", "grid.png", "--steps", 2).status == 0
    with Image.open("grid.png") as image:
        is_distractor = (np.asarray(image) == DISTRACTOR_COLOR).all(axis=2)
    assert not is_distractor[:, :192].any() and is_distractor[:, 196:].any()


@pytest.mark.parametrize("arguments", [("--out", "figure.png"), ()])
def test_existing_file_is_not_overwritten(cli, arguments):
    path = Path(arguments[1] if arguments else "Synthetic-Linear-dw2-v0.gif")
    path.write_text("a user's figure")
    done = cli("show", "Synthetic-Linear-dw2-v0", *arguments)
    assert done.status == 2 and "already exists" in done.err
    assert path.read_text() == "a user's figure"


def test_environment_without_images_names_the_render_mode(cli, examples):
    done = cli("show", f"{examples}/envs.py:Walk-v0")
    assert done.status == 2 and "render_modes" in done.err
