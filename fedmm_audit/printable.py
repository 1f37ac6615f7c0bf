"""Users' text in a form that can be shown anywhere."""

import unicodedata

_INVISIBLE = ("Cc", "Cf", "Cs", "Cn", "Zl", "Zp")


def printable(text: str) -> str:
    """With control characters spelt out, so that none moves a cursor or reverses a line."""
    if text.isprintable():
        return text
    return "".join(spelt_out(c) if unicodedata.category(c) in _INVISIBLE else c for c in text)


def spelt_out(text: str) -> str:
    return ascii(text)[1:-1]


def for_terminal(text: str, encoding: str | None) -> str:
    """Line breaks stay, and whatever the stream cannot encode is spelt out too."""
    lines, encoding = "\n".join(map(printable, text.split("\n"))), encoding or "utf-8"
    return lines.encode(encoding, "backslashreplace").decode(encoding)
