"""Escaping of user text for Markdown and LaTeX."""

import re
from html import escape

from fedmm_audit.printable import printable

# Characters that start emphasis, code, a link, a cell, mathematics or a mention.
_MARKDOWN = re.compile(r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_MARKDOWN_LIST = re.compile(r"^(\d*)([-+.)])")
_LATEX = str.maketrans(
    {special: "\\" + special for special in "#$%&_{}"}
    # After a line break or a rule, these would be read as its options.
    | {option: "{" + option + "}" for option in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "'": r"\textquotesingle{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
        "−": "$-$",
        "∞": r"$\infty$",
        "≥": r"$\geq$",
        "≤": r"$\leq$",
        "ε": r"$\varepsilon$",
        "δ": r"$\delta$",
    }
)
_LATEX_LIGATURE = re.compile(r"([-,])(?=\1)")


def escape_markdown(value: object) -> str:
    """Escape `value` for a table cell or the middle of a line."""
    return escape(_MARKDOWN.sub(r"\\\g<0>", printable(str(value))), quote=False)


def escape_markdown_line(value: object) -> str:
    """Escape `value` for the start of a line, where a sign or a number could open a list."""
    return _MARKDOWN_LIST.sub(r"\1\\\2", escape_markdown(value).lstrip())


def escape_latex(value: object) -> str:
    return _LATEX_LIGATURE.sub(r"\1\\kern0pt ", printable(str(value)).translate(_LATEX))
