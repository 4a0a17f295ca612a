"""Parts of error messages."""

import re
from collections.abc import Callable, Iterable

_MOST_LISTED = 50
_LONGEST_WORD = 256  # Matching a word of megabytes would take seconds.


def suggest(word: object, choices: Iterable[str], quote: Callable[[str], str] = repr) -> str:
    """Returns a sentence that suggests the closest choice, or lists the choices if none is close."""
    import difflib

    choices = list(choices)
    by_lower = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(str(word)[:_LONGEST_WORD].lower(), by_lower, n=1):
        return f"Did you mean {quote(by_lower[near[0]])}?"
    if not choices:
        return "There is none to choose from."
    others = f" and {len(choices) - _MOST_LISTED:,} more" * (len(choices) > _MOST_LISTED)
    return f"Choose from: {', '.join(map(quote, choices[:_MOST_LISTED]))}{others}."


def brief(value: object) -> str:
    """Returns a value's repr, shortened to fit in a message."""
    try:
        text = re.sub(r"\n\s*", " ", repr(value))
    except (RecursionError, ValueError):  # Python prints no integer of over 4,300 digits.
        return f"a huge {type(value).__name__}"
    return text if len(text) <= 60 else text[:57] + "..."


def printable(text: str) -> str:
    """Escapes control characters, so that text from a file cannot forge a line or control the terminal."""
    escaped = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    return escaped.replace("##[", r"##\x5b")  # CI runners treat this as a command anywhere in a line.
