"""Users' code is hashed as it was loaded, and is pinned for other processes."""

import importlib
import pickle
import shutil
import sys
from pathlib import Path

import cloudpickle
import pytest

from adjepa_bench.utils.imports import hash_modules, hash_source, load_module
from adjepa_bench.utils.pinning import pin_sources

SOURCE = """
SCALE = 1
class Model:
    rate = 0.1
    def get_value(self): return 1
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """An importable working directory, whose modules are forgotten afterward."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in repr(vars(module).get("__spec__")):
            del sys.modules[name]


def test_hash_covers_lazily_imported_helpers_but_not_their_layout(tmp_path):
    Path("mine.py").write_text("def get_value():\n    from helper import VALUE\n")
    hashes = []
    for text in (b"VALUE = 1\n", b"VALUE = 1\r\n", b"VALUE=1  # comment\n", b"VALUE = 2\n"):
        Path("helper.py").write_bytes(text)
        function = load_module(str(tmp_path / "mine.py")).get_value
        hashes.append((hash_source(function), hash_source(function, exact_text=True)))
    semantic, exact = zip(*hashes, strict=True)
    assert semantic[0] == semantic[1] == semantic[2] != semantic[3]
    assert exact[0] == exact[1] and len(set(exact)) == 3


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return 1", "return 2"),
        ("SCALE = 1", "SCALE = 2"),
        ("rate = 0.1", "rate = 0.2"),
        ("return 1", "return 1\n    def after_step(self): pass"),
        ("return 1", "return 1\n    horizon = 4"),
    ],
)
def test_edit_after_import_is_not_hashed_as_the_loaded_code(old, new):
    Path("edited.py").write_text(SOURCE)
    module = importlib.import_module("edited")
    old_class = module.Model
    Path("edited.py").write_text(SOURCE.replace(old, new))
    before_reload = hash_source(old_class)
    assert hash_source(old_class) == before_reload
    assert b"get_value" in cloudpickle.dumps(old_class)  # A worker cannot import it.
    after_reload = hash_source(importlib.reload(module).Model)
    assert after_reload not in (before_reload, hash_source(old_class))


def test_hash_of_a_loaded_module_survives_an_edit():
    Path("kept.py").write_text(SOURCE)
    expected = hash_modules([load_module("kept")])
    Path("kept.py").write_text("syntax error")
    assert hash_modules([load_module("kept")]) == expected


@pytest.mark.parametrize("module_path", ["source/main.py", "package.main"])
def test_pinned_code_runs_in_a_process_without_the_files(python, tmp_path, module_path):
    main = "def get_value():\n    from package.nested import helper\n    return helper.VALUE\n"
    files = {
        "main.py": main,
        "package/main.py": main,
        "package/__init__.py": "from .base import BASE",
        "package/base.py": "BASE = 40",
        "package/nested/helper.py": "from .. import BASE\nVALUE = BASE + 2",
    }
    for name, text in files.items():
        Path("source", name).parent.mkdir(parents=True, exist_ok=True)
        Path("source", name).write_text(text)
    sys.path.append(str(tmp_path / "source"))
    module_path = str(tmp_path / module_path) if module_path.endswith(".py") else module_path
    with pin_sources() as sources:
        expected_hash = hash_modules([load_module(module_path)])
    shutil.rmtree("source")
    completed = python(f"""
import pickle
from adjepa_bench.utils.imports import hash_modules, load_module, pin_sources
with pin_sources(pickle.loads({pickle.dumps(sources)!r})):
    module = load_module({module_path!r})
    print(module.get_value(), hash_modules([module]))
""")
    assert completed.stdout.split() == ["42", expected_hash], completed.stderr
