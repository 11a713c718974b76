"""Format text for display."""

import re

# C0 and C1 controls, line and paragraph separators, bidirectional controls and lone surrogates.
_CONTROL_CHARACTER = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def pluralize_noun(noun: str, count: int) -> str:
    """Return the form of a regular English `noun` that agrees with `count`."""
    return noun if count == 1 else re.sub("(?<=[^aeiou])y$", "ie", noun) + "s"


def format_count(count: int, noun: str) -> str:
    """Return, for example, "1 entry" or "2 entries"."""
    return f"{count} {pluralize_noun(noun, count)}"


def escape_control_characters(text: str, keep_newlines: bool = False) -> str:
    r"""Replace each character that could control a terminal or reorder text with its escape.

    Args:
        text: A name, a setting or a message that contains one.
        keep_newlines: Leave line feeds unescaped, for a message of several lines.

    Returns:
        `text` with, for example, ESC written as `\x1b` and U+202E as `\u202e`.
    """
    lines = text.split("\n") if keep_newlines else [text]
    return "\n".join(_CONTROL_CHARACTER.sub(_escape_match, line) for line in lines)


def _escape_match(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()
