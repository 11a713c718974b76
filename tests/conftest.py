import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import hypothesis
import pytest

from adjepa_bench.cli import main

hypothesis.settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """One cache for all tests and test workers, never the user's own."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ADJEPA_BENCH_CACHE", str(base / "cache"))
        yield base


@pytest.fixture(scope="session", autouse=True)
def skip_plots():
    """Drawing a small cell's plot takes about as long as running it."""
    with mock.patch("adjepa_bench.runner.sweep.save_score_plots", return_value=[]):
        yield


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).parents[1]


@pytest.fixture(scope="session")
def examples(repository):
    """Models and environments as users would write them."""
    return repository / "tests" / "examples"


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the command line in this process, in an empty directory."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        out, err, status = io.StringIO(), io.StringIO(), 0
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            try:
                main([str(argument) for argument in arguments])
            except SystemExit as stop:
                status = stop.code
        text = out.getvalue()
        return SimpleNamespace(
            status=status, out=text, err=err.getvalue(), json=lambda: json.loads(text)
        )

    return call


@pytest.fixture(scope="session")
def python():
    """Runs code in a fresh interpreter, with no display and no GL settings."""

    def call(code, cwd=None, **variables):
        env = {
            k: v
            for k, v in os.environ.items()
            if k not in ("DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM")
        }
        return subprocess.run(
            [sys.executable, "-c", code],
            env=env | variables,
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=200,
        )

    return call
