"""Escape a submitter's text for each output format. Jinja2's autoescaping covers HTML markup."""

import re
from urllib.parse import quote

_LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    # Unbraced, these would be read as options of a preceding `\\`.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with no Markdown markup, math, mention or automatic link."""
    return re.sub(r"[\\`*_\[\]<>|&~$!@:#]|(?<=www)\.", r"\\\g<0>", _collapse_whitespace(text))


def escape_markdown_url(url: str) -> str:
    """Return `url` percent-encoded so that it cannot end a Markdown link."""
    return quote(url, safe="/:?=&#%+,;@")


def escape_latex(text: str) -> str:
    """Return `text` on one line, with no LaTeX command or special character."""
    return _collapse_whitespace(text).translate(str.maketrans(_LATEX_ESCAPES))


def escape_spreadsheet(text: str) -> str:
    """Return `text` with a leading apostrophe if a spreadsheet would evaluate it as a formula."""
    text = _collapse_whitespace(text)
    return "'" + text if text.startswith(("=", "+", "-", "@")) else text
