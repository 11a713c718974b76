"""MkDocs hook: replace each `<!-- generated: NAME -->` with a section that the code determines."""

import contextlib
import io
import re

import adjepa_bench
from adjepa_bench import cli


def _render_commands() -> str:
    sections = []
    for name in cli.COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
            cli.main([name, "--help"])
        sections.append(f"## {name}\n\n```text\n{output.getvalue().strip()}\n```")
    return "\n\n".join(sections)


def _render_exports() -> str:
    # Functions first, since they are the entry points.
    names = sorted(adjepa_bench.__all__, key=lambda name: (name == "networks", name[0].isupper()))
    return "\n\n".join(f"::: adjepa_bench.{name}" for name in names)


_RENDERERS = {"commands": _render_commands, "exports": _render_exports}


def on_page_markdown(markdown: str, **_: object) -> str:
    return re.sub(r"<!-- generated: (\w+) -->", lambda match: _RENDERERS[match[1]](), markdown)
