"""Write api.md from the docstrings of everything that `__all__` lists: `python docs/make_api.py`."""

import dataclasses
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import export
import jaxrl

PAGE = Path(__file__).with_name("api.md")
_INTERNAL = {
    *("breaks", "draw_noise", "encoder_for", "explore", "forbidden", "log_prob_of_noise", "output_range"),
    *("divergences", "predict", "with_defaults", "inheriting", "fitted", "rows"),
    *("actor_space", "blank_features", "body", "check_body", "critic_only", "mask_leaves", "seen_by_actor"),
}
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):\n((?:    .*\n?)+)", re.MULTILINE)
_EXAMPLE = re.compile(r"^>>> .*\n?(?:.+\n?)*", re.MULTILINE)


def public(module: ModuleType) -> Iterator[tuple[str, Any]]:
    """`module` and each public thing in it by its full name, and then the same for its public modules."""
    members = {name: getattr(module, name) for name in module.__all__}
    yield module.__name__, module
    yield from ((f"{module.__name__}.{name}", item) for name, item in members.items() if not inspect.ismodule(item))
    for item in filter(inspect.ismodule, members.values()):
        yield from public(item)


def signature(function: Any) -> str:
    """Without annotations and `self`."""
    given = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    text = str(inspect.Signature([each.replace(annotation=each.empty) for each in given]))
    return re.sub(r"<function (\w+) at \w+>", r"\1", text)


def prose(item: Any) -> str:
    """A docstring as Markdown."""

    def listed(section: re.Match[str]) -> str:
        entries = re.split(r"\n(?=    \S)", section[2].rstrip())
        lines = [re.sub(r"^([\w*]+):", r"`\1`:", " ".join(entry.split())) for entry in entries]
        return f"{section[1]}:\n\n" + "".join(f"- {line}\n" for line in lines)

    text = _SECTION.sub(listed, inspect.cleandoc(item.__doc__ or ""))
    return _EXAMPLE.sub(lambda example: f"```pycon\n{example[0].rstrip()}\n```\n", text).strip()


def methods(kind: type) -> Iterator[tuple[str, Any]]:
    """The documented methods and properties of a class, and of those of its bases that have no entry of their own."""
    owners = [kind, *(base for base in kind.__bases__ if base.__name__ in ("_Results", "Addon"))]
    for name, member in (pair for owner in owners for pair in vars(owner).items()):
        member = getattr(kind, name) if isinstance(member, classmethod) else member
        function = member.fget if isinstance(member, property) else member
        is_ours = inspect.isroutine(function) and (getattr(function, "__module__", "") or "").startswith("jaxrl")
        if is_ours and not name.startswith("_") and name not in _INTERNAL and function.__doc__:
            yield name, member


def page() -> str:
    parts, seen = ["# API reference", "Made from the docstrings by `python docs/make_api.py`."], set()
    for name, item in [*public(jaxrl), *public(export)]:
        if inspect.ismodule(item):
            parts += [f"## {name}", prose(item)]
        elif id(item) not in seen and callable(item):
            seen.add(id(item))
            is_made = not inspect.isclass(item) or not (issubclass(item, Exception) or item is jaxrl.Sweep)
            maker = item.__init__ if dataclasses.is_dataclass(item) or "__init__" in vars(item) else item
            parts += [f"### {name}", f"`{item.__name__}{signature(maker)}`" if is_made else "", prose(item)]
            for method, member in methods(item) if inspect.isclass(item) else []:
                call = "" if isinstance(member, property) else signature(member)
                parts += [f"#### `{item.__name__}.{method}{call}`", prose(member)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
