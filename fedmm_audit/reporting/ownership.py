"""Signatures that distinguish generated figures and tables from users' files."""

import re
from pathlib import Path


def build_signature(name: str) -> str:
    """The marker embedded in a generated file. It includes `name`, so renamed copies differ."""
    return f"fedmm-audit ({name})"


def is_generated_file(path: Path) -> bool:
    if path.suffix not in (".png", ".pdf", ".tex") or not path.is_file():
        return False
    # PDF escapes parentheses with a backslash.
    pattern = (
        re.escape(build_signature(path.name)).replace(r"\(", r"\\?\(").replace(r"\)", r"\\?\)")
    )
    return bool(re.search(pattern, path.read_bytes().decode("latin-1")))
