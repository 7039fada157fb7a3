"""Reading YAML and JSON files, as editors save them, into dicts, lists, `Scalar`s and None. Sizes are limited."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from jaxrl._base import Json, UsageError
from jaxrl.config.scalars import Quoted, Scalar

MOST_BYTES = 2**20
MOST_LEVELS = 32
MOST_VALUES = 50_000

_ENCODINGS = [
    "utf-8",
    "utf-8-sig",
    "cp1252",
    *(f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")),
]
_STANDARD_TAG = "tag:yaml.org,2002:"
_TAGS = {None, "!", *(_STANDARD_TAG + name for name in ("str", "int", "float", "bool", "null", "map", "seq", "merge"))}
# ML-Agents 0.25 writes these into a run's configuration.yaml. What they mark is read as plain data, like the rest.
_TAGS |= {
    f"{_STANDARD_TAG}python/object/apply:mlagents.trainers.settings.DefaultTrainerDict",
    f"{_STANDARD_TAG}python/name:mlagents.trainers.settings.TrainerSettings",
}
_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|(?<![:\w/])//[^\n]*|(?<![\w/])/\*.*?(?:\*/|\Z)', re.DOTALL)
_NO_SEPARATOR = re.compile(r"([\w.]+)(?::| *[=：] *)([^\s:].{0,80})")
_AS_TYPED = str.maketrans({"\u00a0": " ", "\u202f": " ", "\ufeff": "", "\u200b": "", "\x1a": ""})


class _Node(NamedTuple):
    """A value, with the numbers of values, characters and levels that it has once its aliases are expanded."""

    value: Json
    values: int = 1
    characters: int = 0
    levels: int = 0


def read(path: Path) -> Json:
    """The one document in the file. The caller adds the file's name to an error."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"It cannot be read: {error.strerror}.") from error
    if len(data) > MOST_BYTES:
        raise UsageError(f"It is larger than {MOST_BYTES:,} bytes, the limit for a settings file.")
    return parse(_decode(data))


def parse(text: str) -> Json:
    """The one document in `text`, or None if there is none. Nothing but plain data is ever built."""
    text = _tidy(text)
    try:
        events = yaml.parse(text, yaml.SafeLoader)
        composer = _Composer(events)
        starts = (event for event in events if isinstance(event, yaml.DocumentStartEvent))
        documents = [composer.node(next(events), 0).value for _ in starts]
    except yaml.MarkedYAMLError as error:
        raise UsageError(_syntax_error(error, text)) from error
    except UsageError:
        raise
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise UsageError(f"It is not YAML or JSON text: {str(error).splitlines()[0]}.") from error
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise UsageError(f"It holds {len(documents)} documents, split by ---; keep one.")
    return documents[0] if documents else None


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> str:
    """PyYAML notices `gamma:0.9` only at the next setting, so the line that is wrong is looked for above it."""
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    for number, content in enumerate(text.split("\n")[:line], 1):
        if found := _NO_SEPARATOR.fullmatch(content.partition(" #")[0].strip()):
            return f"Line {number} needs a colon and a space after its name; write `{found[1]}: {found[2]}`."
    if error.problem == "mapping values are not allowed here":
        return f"Line {line} is indented under a line that has a value already, or has a second `: `."
    within = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
    return f"Line {line} is not valid YAML or JSON: {error.problem}{within}."


def _decode(data: bytes) -> str:
    import chardet  # Here, so that a command without a file does not wait for it.

    encoding = chardet.detect(data, max_bytes=MOST_BYTES, include_encodings=_ENCODINGS)["encoding"] or "utf-8"
    try:
        # cp1252 stands for any Windows code page, whose own letters are harmless in a comment.
        return data.decode(encoding, "replace" if encoding.endswith("1252") else "strict")
    except UnicodeDecodeError as error:
        raise UsageError(
            f"It is not YAML or JSON text in {encoding.upper()}, or is cut short; save it as UTF-8."
        ) from error


def _tidy(text: str) -> str:
    """`text` without what editors add and PyYAML refuses: tabs, invisible characters, and comments in JSON."""
    text = re.sub(r"\r?\r\n|\r", "\n", text).translate(_AS_TYPED)
    if text.lstrip().startswith(("{", "//", "/*")):
        text = _STRING_OR_COMMENT.sub(
            lambda found: found[0] if found[0][0] == '"' else "\n" * found[0].count("\n"), text
        )
    else:
        indents = [_indent(line) for line in text.split("\n")]
        with_tabs = [number for number, indent in enumerate(indents, 1) if "\t" in indent]
        if with_tabs and any(" " in indent for indent in indents):
            raise UsageError(f"Line {with_tabs[0]} is indented with a tab, and the file has spaces too; use spaces.")
    return text.replace("\t", "  ")


def _indent(line: str) -> str:
    """The line's indentation, or "" for a blank line or a comment."""
    rest = line.lstrip(" \t")
    return line.removesuffix(rest) if rest and not rest.startswith("#") else ""


class _Composer:
    """Builds documents from the parser's events. PyYAML's own composer has no limits and drops repeated keys."""

    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, _Node] = {}
        self._values = self._characters = 0

    def node(self, event: Any, level: int) -> _Node:
        line, values_before, characters_before = event.start_mark.line + 1, self._values, self._characters
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise UsageError(f"Line {line} refers to *{event.anchor}, which is not defined above it.")
            node = self._anchors[event.anchor]
            self._count(line, node.values, node.characters, level + node.levels)
            return node
        if event.tag not in _TAGS:
            raise UsageError(f"Line {line} has the tag {event.tag!r}; a settings file holds plain data, so remove it.")
        if isinstance(event, yaml.ScalarEvent):
            self._count(line, 1, len(event.value), level)
            node = _Node(_scalar(event), characters=len(event.value))
        else:
            self._count(line, 1, 0, level)
            lines, children = [], []
            while not isinstance(child := next(self._events), yaml.CollectionEndEvent):
                lines.append(child.start_mark.line + 1)
                children.append(self.node(child, level + 1))
            values = [child.value for child in children]
            value = values if isinstance(event, yaml.SequenceStartEvent) else _mapping(values, lines)
            levels = 1 + max((child.levels for child in children), default=0)
            node = _Node(value, self._values - values_before, self._characters - characters_before, levels)
        if event.anchor is not None:
            self._anchors[event.anchor] = node
        return node

    def _count(self, line: int, values: int, characters: int, level: int) -> None:
        self._values += values
        self._characters += characters
        if self._values > MOST_VALUES or self._characters > MOST_BYTES:
            limit = f"{MOST_VALUES:,} values" if self._values > MOST_VALUES else f"{MOST_BYTES:,} characters"
            raise UsageError(f"By line {line} it holds over {limit}, aliases expanded; that is the limit.")
        if level > MOST_LEVELS:
            raise UsageError(f"Line {line} is nested deeper than {MOST_LEVELS} levels, which is the limit.")


def _scalar(event: yaml.ScalarEvent) -> str | None:
    text = event.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # JSON escapes emoji as pairs.
    if event.tag == f"{_STANDARD_TAG}str":
        return text
    return Quoted(text) if event.style else Scalar(text) if text else None


def _mapping(keys_and_values: list[Json], lines: list[int]) -> dict[str, Json]:
    own: dict[str, Json] = {}
    seen: dict[str, int] = {}
    for key, value, line in zip(keys_and_values[::2], keys_and_values[1::2], lines[::2], strict=True):
        if not isinstance(key, str):
            raise UsageError(f"Line {line} has a key that is not a name.")
        if (key := str(key).strip()) in seen:
            raise UsageError(f"Line {line} repeats the key {key!r} of line {seen[key]}; keep one of them.")
        own[key], seen[key] = value, line
    merged = own.pop("<<", [])
    for inherited in merged if isinstance(merged, list) else [merged]:
        if not isinstance(inherited, dict):
            raise UsageError(f"The << of line {seen['<<']} must refer to a section, as in `<<: *name`.")
        own = inherited | own
    return own
