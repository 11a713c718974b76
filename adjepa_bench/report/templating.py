"""Render the Jinja2 templates of reports, leaderboards and diagnoses."""

import re
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from adjepa_bench.report import charts, escaping, heat_maps, svg
from adjepa_bench.report.formatting import format_score, format_score_heading
from adjepa_bench.results.statistics import Interval
from adjepa_bench.utils.text import escape_control_characters

_LATEX_SYMBOLS = str.maketrans({"±": r"$\pm$", "↓": r"$\downarrow$"})


def render_template(
    name: str, context: dict[str, Any], package: str = "adjepa_bench.report"
) -> str:
    """Return the text of a template of `package`, with control characters escaped."""
    text = _make_environment(package).get_template(name).render(context)
    # Cards may contain directional marks, which their validation accepts.
    return escape_control_characters(text, keep_newlines=True)


@cache
def _make_environment(package: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        autoescape=jinja2.select_autoescape(["html.j2"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals |= {"svg": svg, "charts": charts, "heat_maps": heat_maps}
    environment.filters |= {
        "score": format_score,
        "interval": _format_interval,
        "count_range": _format_count_range,
        "heading": format_score_heading,
        "breakable": _insert_word_breaks,
        "md": escaping.escape_markdown,
        "md_url": escaping.escape_markdown_url,
        "tex": lambda text: escaping.escape_latex(text).translate(_LATEX_SYMBOLS),
    }
    return environment


def _format_interval(interval: Interval | None) -> str:
    return "" if interval is None else f"[{', '.join(map(format_score, interval))}]"


def _format_count_range(bounds: tuple[int, int]) -> str:
    counts = (f"{count / 1e6:.2f}M" if count >= 10_000 else str(count) for count in bounds)
    return " to ".join(dict.fromkeys(counts))


def _insert_word_breaks(text: str) -> Markup:
    """Escape `text` for HTML, and let it wrap inside names such as `CartpoleSwingup`."""
    return Markup("<wbr>").join(re.split(r"(?<=[a-z])(?=[A-Z])|(?<==)", text))
