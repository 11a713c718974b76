"""Copies of a committed result with chosen fields."""

import itertools
import json
from pathlib import Path

import pytest

from adjepa_bench import Result


@pytest.fixture(scope="session")
def make_result(repository):
    path = repository / "leaderboards/entries/centered"
    content = json.loads((path / "FourRooms-Distract-n30-v0-quick-seed0.result.json").read_text())
    content["scores"] |= {
        f"effect_{horizon}": content["scores"]["effect"] for horizon in (1, 4, 16)
    }

    def make(overall=0.5, precision="float32", scores=None, **changes):
        fields = content | {"schema_version": 2, "protocol_version": 2} | changes
        fields["scores"] = content["scores"] | {"overall": overall} | (scores or {})
        fields["reasons"] = {k: "n/a" for k, value in fields["scores"].items() if value is None}
        fields["hardware"] = content["hardware"] | {"precision": precision}
        fields["config"] = changes.get("config", content["config"] | fields["config_changes"])
        return Result.model_validate(fields)

    return make


@pytest.fixture
def write_result(make_result, cli):
    """Write a result below `runs` in the working directory of `cli`."""
    indices = itertools.count()

    def write(*arguments, **changes):
        path = Path("runs", f"{next(indices):04}", "result.json")
        path.parent.mkdir(parents=True)
        path.write_text(make_result(*arguments, **changes).to_json(), "utf-8")

    return write
