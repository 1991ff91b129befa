"""Paths as they were typed.

MONAI's command line reads values as Python, which makes `batch#2` into `batch` and `2024_01` into 202401. Its
configs then read any text as an id, which makes `batch#2` into `batch::2`.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fire.parser import DefaultParseValue  # type: ignore[import-untyped]

PATH_SETTING = re.compile(r"(_dir|_file|_bundle|_root|_path|(^|#|::)weights)$")
_ID_MARKS = ("@", "$", "%")


def misread_paths(words: Sequence[str], config: Any) -> dict[str, Path]:
    """Each path among the command's `words`, if `config` holds what MONAI has made of it."""
    return {
        name: Path(text)
        for name, text in dict(_options(words)).items()
        if PATH_SETTING.search(name)
        and name in config
        # A workflow that another one starts has settings of its own.
        and same_setting(config[name], DefaultParseValue(text))
        and not _is_meant_as_code(text)
    }


def respelt_paths(node: Any, name: str = "") -> dict[str, Path]:
    """By id, each path of a config that had a `#`. MONAI leaves a `Path` alone."""
    if isinstance(node, str):
        is_path = PATH_SETTING.search(re.sub(r"::\d+$", "", name)) and not node.startswith(_ID_MARKS)
        is_respelt = is_path and "::" in node and not Path(node).exists()
        return {name: Path(node.replace("::", "#"))} if is_respelt else {}
    items = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    found = (respelt_paths(child, f"{name}::{key}" if name else str(key)) for key, child in items)
    return {key: path for paths in found for key, path in paths.items()}


def same_setting(first: Any, second: Any) -> bool:
    """Whether two values are one to MONAI."""
    return repr(first).replace("#", "::") == repr(second).replace("#", "::")


def _options(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    for word, following in zip(words, [*words[1:], "--"], strict=True):
        name, equals, text = word.lstrip("-").partition("=")
        if word.startswith("-") and (equals or not following.startswith("--")):
            yield name.replace("-", "_"), text if equals else following


def _is_meant_as_code(text: str) -> bool:
    """`None`, references, text in quotes and a list of names keep their meaning."""
    if text in ("", "None") or text.startswith(_ID_MARKS):
        return True
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    is_list = text.startswith("[") and text.endswith("]") and any(mark in text for mark in "'\",")
    return (is_quoted or is_list) and not Path(text).exists()
