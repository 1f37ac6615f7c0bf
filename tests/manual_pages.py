"""The README and the pages under docs/, as the examples and links that they hold."""

import re
import shlex
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHELLS = ("", "sh", "bash")
_INLINE_COMMAND = re.compile(r"(fedmm-audit|python3?|pip) \S")


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


@cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def _inline(page, *kinds):
    return [c for token in _tokens(page) for c in token.children or () if c.type in kinds]


def blocks(*languages):
    """Fenced and indented blocks, of any language unless some are given."""
    blocks = [
        Block(page, token.map[0] + 1, token.info.strip(), token.content)
        for page in PAGES
        for token in _tokens(page)
        if token.type in ("fence", "code_block")
    ]
    return [block for block in blocks if not languages or block.language in languages]


def spans(page):
    return [token.content for token in _inline(page, "code_inline")]


def commands():
    """Each distinct command of the shell blocks and of the running text, as its words."""
    lines = [
        line
        for block in blocks(*SHELLS)
        for line in re.sub(r"\s*\\\n\s*", " ", block.text).splitlines()
    ]
    lines += [span for page in PAGES for span in spans(page) if _INLINE_COMMAND.match(span)]
    commands = set()
    for line in lines:
        # Two spaces begin a remark, and brackets mark an optional setting.
        written = re.sub(r" \[([\w.]+=\S+)\]", r" \1", line.strip().partition("  ")[0])
        commands |= {tuple(shlex.split(part, comments=True)) for part in written.split("&&")}
    return sorted(commands - {()})


def local_links(page):
    targets = [t.attrs.get("href") or t.attrs["src"] for t in _inline(page, "link_open", "image")]
    return [target for target in targets if "://" not in target]


def anchors(page):
    """As GitHub names headings."""
    tokens, slugs = _tokens(page), []
    for opening, title in pairwise(tokens):
        if opening.type == "heading_open":
            slugs.append(re.sub(r"[^\w\- ]", "", title.content.lower()).replace(" ", "-"))
    return {
        f"{name}-{slugs[:index].count(name)}".removesuffix("-0") for index, name in enumerate(slugs)
    }
