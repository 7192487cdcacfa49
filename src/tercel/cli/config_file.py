"""Reads the YAML file of --config."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass

import yaml

from tercel.core.errors import LoadError
from tercel.text.user_file import read_user_text

_NULL = "tag:yaml.org,2002:null"


@dataclass(frozen=True, slots=True)
class Entry:
    name: str  # in snake_case, without leading dashes
    value: str  # as it would be typed
    is_list: bool  # then `value` has its items, separated by commas
    line: int


def read_config_file(path: str) -> list[Entry]:
    """The flags that the file sets. Values stay text, since YAML would read `api-key: 0123` as the number 83."""
    try:
        root = yaml.compose(read_user_text(path), yaml.SafeLoader)
        if root is None:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise LoadError(f"{path} must have a line `flag: value` for each flag")
        return list(_entries(path, root))
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise LoadError(f"{path}{where} is not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise LoadError(f"{path} is not valid YAML: {str(error).splitlines()[0]}") from None


def _entries(path: str, root: yaml.MappingNode) -> Iterator[Entry]:
    seen = set()
    for key, node in root.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise LoadError(f"{path}, line {line} must start with the name of a flag")
        name = key.value.removeprefix("--").replace("-", "_")
        if name in seen:
            raise LoadError(f"{path}, line {line}: {key.value!r} is given twice")
        seen.add(name)
        if node.tag == _NULL:
            continue
        try:
            value = _as_text(node)
        except (TypeError, ValueError):
            raise LoadError(f"{path}, line {line}: the value of {key.value!r} cannot be written as JSON") from None
        yield Entry(name, value, isinstance(node, yaml.SequenceNode), line)


def _as_text(node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        text: str = node.value
        return os.path.expanduser(text) if text.startswith("~/") else text  # as a shell would have
    if isinstance(node, yaml.SequenceNode):
        return ",".join(map(_as_text, node.value))
    return json.dumps(yaml.SafeLoader("").construct_document(node))
