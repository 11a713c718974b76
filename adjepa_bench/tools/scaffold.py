"""Write a new model file."""

import keyword
import re
from importlib import resources
from pathlib import Path
from string import Template

from adjepa_bench.errors import UsageError
from adjepa_bench.utils.files import require_new_path, write_atomic

# A file with one of these names would shadow a module, or a name, that the template imports.
_RESERVED_MODULES = {
    "torch",
    "numpy",
    "math",
    "random",
    "dataclasses",
    "gymnasium",
    "adjepa_bench",
    "world_model",
}


def write_model_file(name: str) -> str:
    """Write `name`.py and return its `file.py:Class`. Raise `UsageError` for an invalid name."""
    directory, stem = Path(name).parent, Path(name).name.removesuffix(".py")
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z0-9]+", stem)
    class_name = "".join(word[0].upper() + word[1:] for word in words)
    module = "_".join(words).lower()
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_ -]*", stem) or keyword.iskeyword(class_name):
        raise UsageError(f"name={stem!r} must be a letter, then letters, digits, - or _")
    if module in _RESERVED_MODULES or class_name == "F":
        raise UsageError(
            f"name={stem!r} shadows a module that the generated file imports. Choose another name"
        )
    path = require_new_path(directory / f"{module}.py")
    template = resources.files(__package__).joinpath("model_template.py.txt").read_text("utf-8")
    write_atomic(path, Template(template).substitute(name=class_name, file=path.name))
    return f"{path}:{class_name}"
