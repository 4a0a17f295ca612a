"""Reads YAML as plain data. A tag, such as `!!python/object/apply`, is ignored: nothing is ever built from one."""

import re
from pathlib import Path
from typing import Any

import yaml

from rlserve_runtime.errors import InputError
from rlserve_runtime.support import limits
from rlserve_runtime.support.config_files import read_text, slips_in


class _PlainLoader(yaml.SafeLoader):
    """Keeps what a tag is attached to, and refuses a key that is given twice."""

    def construct_untagged(self, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        return self.construct_sequence(node, deep=True) if isinstance(node, yaml.SequenceNode) else node.value

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


_PlainLoader.add_multi_constructor("", lambda loader, _, node: loader.construct_untagged(node))
# YAML 1.1 takes 1e-3 for text. The trainers' C++ readers take it for a number, as YAML 1.2 does.
_PlainLoader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None)


def read_yaml(path: Path) -> dict[str, Any]:
    text = read_text(path, "config")
    # YAML allows a tab after a line's indentation, but PyYAML does not.
    lines = (line[: len(line) - len(line.lstrip())] + line.lstrip().replace("\t", " ") for line in text.split("\n"))
    try:
        document = yaml.load("\n".join(map(str.rstrip, lines)), _PlainLoader)
        _count(document, {}, f"The config {path}")
    except RecursionError:
        raise InputError(limits.NESTING.refusal(f"The config {path}")) from None
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"{getattr(error, 'problem', '')}, in line {mark.line + 1}" if mark else str(error).partition("\n")[0]
        hint = slips_in(text) + slips_in(text, {r"^ *\t+ *\S": "Indent with spaces: YAML allows no tabs there."})
        raise InputError(f"The config {path} is not valid YAML: {cause}.{hint}") from None
    if not isinstance(document, dict):
        raise InputError(
            f"The config {path} must hold keys and values, not a {type(document).__name__}.{slips_in(text)}"
        )
    return document


def _count(value: Any, counts: dict[int, int], what: str) -> int:
    """Counts the values with every alias written out. A few lines of aliases can stand for billions."""
    if not isinstance(value, dict | list | tuple):
        return 1
    if id(value) not in counts:
        items = value.values() if isinstance(value, dict) else value
        counts[id(value)] = 1 + sum(_count(item, counts, what) for item in items)
        limits.ENTRY.check(counts[id(value)], what)
    return counts[id(value)]
