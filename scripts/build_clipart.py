"""Build the `clipart` sample from Debian's openclipart-png and openclipart-svg packages.

Usage: python scripts/build_clipart.py [--source /usr/share/openclipart]
"""

import argparse
import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from fedmm_audit.data.clipart import SAMPLE_DIRECTORY
from fedmm_audit.data.images import letterbox_image
from fedmm_audit.data.tokens import rank_words

CLASSES = (
    "animals",
    "buildings",
    "computer",
    "food",
    "geography",
    "office",
    "people",
    "plants",
    "recreation",
    "signs_and_symbols",
    "tools",
    "transportation",
)
SIDE = 32
MAX_PER_CREATOR_AND_CLASS = 60
EMAIL_ADDRESS = re.compile(r"\S+\s?@\s?\S+|\S+ [(\[_]?at[)\]_]? \S+ [(\[_]?dot[)\]_]? \S+", re.I)


@dataclass(frozen=True)
class Drawing:
    label: str
    creator: str
    text: str
    png: Path


def clean(text: str | None) -> str:
    return " ".join(EMAIL_ADDRESS.sub("", text or "").split())


def describe(svg: Path) -> tuple[str, str] | None:
    """The creator and text of a drawing that has both and is tagged as public domain."""
    try:
        work = ElementTree.parse(svg).find(".//{*}Work")
    except ElementTree.ParseError:
        return None
    if work is None:
        return None
    licences = [value for tag in work.findall("{*}license") for value in tag.attrib.values()]
    title = clean(work.findtext("{*}title"))
    creator = " ".join(work.findtext("{*}creator/{*}Agent/{*}title", "").casefold().split())
    if not (title and creator and any("PublicDomain" in licence for licence in licences)):
        return None
    return creator, f"{title} {clean(work.findtext('{*}description'))}".strip()


def find_drawings(source: Path) -> Iterator[Drawing]:
    for label in CLASSES:
        for svg in sorted((source / "svg" / label).rglob("*.svg")):
            png = source / "png" / svg.relative_to(source / "svg").with_suffix(".png")
            if png.is_file() and not svg.is_symlink() and (described := describe(svg)):
                yield Drawing(label, *described, png)


def select(drawings: Iterator[Drawing]) -> Iterator[tuple[Drawing, np.ndarray]]:
    """Drop repeated pictures and texts, and keep prolific creators from filling a class."""
    visited: set[bytes | str] = set()
    counts: Counter[tuple[str, str]] = Counter()
    for drawing in drawings:
        if counts[drawing.creator, drawing.label] == MAX_PER_CREATOR_AND_CLASS:
            continue
        if drawing.text.casefold() in visited:
            continue
        try:
            pixels = letterbox_image(drawing.png, SIDE)
        except (ValueError, Image.DecompressionBombError) as error:
            print(f"Skipped {drawing.png.name}: {error}")
            continue
        is_blank = pixels.min() == pixels.max()
        if not is_blank and pixels.tobytes() not in visited:
            visited.update((pixels.tobytes(), drawing.text.casefold()))
            counts[drawing.creator, drawing.label] += 1
            yield drawing, pixels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=Path("/usr/share/openclipart"))
    drawings, images = zip(*select(find_drawings(parser.parse_args().source)), strict=True)
    creators = dict.fromkeys(drawing.creator for drawing in drawings)
    numbers = {creator: number for number, creator in enumerate(creators)}

    SAMPLE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(SAMPLE_DIRECTORY / "images.npz", images=np.stack(images))
    with (SAMPLE_DIRECTORY / "records.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["label", "creator", "text"])
        writer.writerows((each.label, numbers[each.creator], each.text) for each in drawings)
    words = rank_words((drawing.creator, drawing.text) for drawing in drawings)
    (SAMPLE_DIRECTORY / "words.txt").write_text("\n".join(words) + "\n", encoding="utf-8")
    print(f"Wrote {len(drawings)} drawings by {len(creators)} creators to {SAMPLE_DIRECTORY}")


if __name__ == "__main__":
    main()
