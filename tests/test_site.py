"""The documentation site, and the references that are written by hand."""

import re
import subprocess
import sys
import typing

import markdown
import pytest
from mkdocs.config import load_config
from pydantic import BaseModel

import adjepa_bench
from adjepa_bench.cli import COMMANDS
from adjepa_bench.report.escaping import escape_markdown


@pytest.fixture(scope="module")
def site(repository, tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", directory]
    completed = subprocess.run(command, cwd=repository, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
    return directory


def test_site_is_complete_and_loads_nothing_from_the_network(site):
    for page in site.rglob("*.html"):
        html = page.read_text("utf-8")
        assert not re.search(r"<(script|link|img)[^>]+(src|href)=\"(https?:)?//", html), page
        targets = re.findall(r"<(?:a|img)\b[^>]*? (?:href|src)=\"([^\"#:/][^\"#:]*)[\"#]", html)
        assert [target for target in targets if not (page.parent / target).exists()] == [], page

    api = (site / "reference/api.html").read_text("utf-8")
    assert [name for name in adjepa_bench.__all__ if f'id="adjepa_bench.{name}"' not in api] == []
    commands = (site / "reference/command-line.html").read_text("utf-8")
    assert [name for name in COMMANDS if f"usage: adjepa-bench {name} " not in commands] == []


def test_escaped_card_text_stays_text_on_the_site(repository):
    config = load_config(str(repository / "mkdocs.yml"))
    text = escape_markdown("<img src=x> *a* [b](c) `d` $e$ &lt; |")
    html = markdown.markdown(
        f"| A |\n|---|\n| {text} |",
        extensions=config.markdown_extensions,
        extension_configs=config.mdx_configs,
    )
    assert "<td>&lt;img src=x&gt; *a* [b](c) `d` $e$ &amp;lt; |</td>" in html


def test_result_reference_lists_exactly_the_schemas_fields(repository):
    expected, documented_records = set(), set()
    for name, field in adjepa_bench.Result.model_fields.items():
        expected.add(name)
        for record in {field.annotation, *typing.get_args(field.annotation)} - documented_records:
            if isinstance(record, type) and issubclass(record, BaseModel):
                expected |= {f"{name}.{nested}" for nested in record.model_fields}
                documented_records.add(record)
    page = (repository / "docs/reference/result-json.md").read_text("utf-8")
    assert set(re.findall(r"^\| `([\w.]+)` \|", page, re.MULTILINE)) == expected
