"""Finding and reading YAML files: the working directory's presets first, then the shipped ones."""

from collections.abc import Iterator
from io import StringIO
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, YAMLError

from fedmm_audit.config.merging import MAX_DEPTH, to_builtin_types
from fedmm_audit.errors import InputError

Kind = Literal["scenarios", "datasets", "defenses", "attacks"]
KINDS: tuple[Kind, ...] = ("scenarios", "datasets", "defenses", "attacks")
SUFFIXES = (".yaml", ".yml")

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the presets inside the package; a checkout holds them beside it.
_SHIPPED = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent
_MAX_BYTES = 256_000
_MAX_VALUES = 20_000


def find_presets(kind: Kind) -> dict[str, list[Path]]:
    """The files of each name, the working directory's before the shipped one."""
    paths_by_name: dict[str, list[Path]] = {}
    for directory in dict.fromkeys((Path.cwd() / kind, _SHIPPED / kind)):
        for path in sorted(directory.glob("*.y*ml")):
            paths_by_name.setdefault(path.stem, []).append(path)
    return dict(sorted(paths_by_name.items()))


def read_summary(path: Path) -> str:
    """A preset's opening comment line."""
    first = path.read_text(encoding="utf-8-sig", errors="replace").partition("\n")[0]
    return first[1:].strip() if first.startswith("#") else ""


def parse_yaml(source: str | bytes, origin: str) -> Any:
    if len(source) > _MAX_BYTES:
        raise InputError(f"{origin} is over {_MAX_BYTES:,} bytes, the limit for YAML.")
    reader = YAML(typ="safe", pure=True)
    try:
        if (root := reader.compose(source)) is None:
            return None
        # Aliases and merge keys can expand without end, so they are counted before they do.
        if any(count >= _MAX_VALUES for count, _ in enumerate(_walk_nodes(root, MAX_DEPTH))):
            raise RecursionError
        return to_builtin_types(reader.constructor.construct_document(root))
    except RecursionError:
        raise InputError(
            f"{origin} has over {_MAX_VALUES:,} values or {MAX_DEPTH} levels."
        ) from None
    except (YAMLError, ValueError, TypeError) as error:
        raise InputError(f"{origin} is not valid YAML: {error}") from None


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = parse_yaml(file.read(_MAX_BYTES + 1), str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold settings as `key: value` lines.")
    return content


def to_yaml(content: dict[str, Any]) -> str:
    writer, text = YAML(pure=True), StringIO()
    writer.width = 100
    writer.representer.ignore_aliases = lambda _: True
    writer.dump(content, text)
    return text.getvalue()


def _walk_nodes(node: Node, depth: int) -> Iterator[Node]:
    """Every key and value, as often as aliases repeat it."""
    if depth < 0:
        raise RecursionError
    yield node
    if not isinstance(node, ScalarNode):
        for child in chain(*node.value) if isinstance(node, MappingNode) else node.value:
            yield from _walk_nodes(child, depth - 1)
