"""Copying the shipped bundles, and later bringing a copy up to date without losing an edit.

A copy lists a short hash of each part that it was given: a config's top-level entry, or another whole file.
A part without its hash on that list is the user's.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from analysis.files import write_text, written_whole
from analysis.folders import keep_aside
from cspca.data.digests import text_digest
from cspca.data.layouts.common import read_json
from cspca.runner.bundles import BUNDLES

_REFERENCE = re.compile(r"(?<!\w)@(\w+)")
_NOT_UPDATED = "NOT updated"
_LIST = ".shipped"
_RELEASED = Path(__file__).with_name("released_parts.json")
"""The list for copies from releases that wrote none."""


def update_bundles(target: Path) -> Iterator[str]:
    """Write the shipped bundles into `target`. Yields a line for each file that the user had changed."""
    for shipped in sorted(BUNDLES.iterdir()):
        copy = target / shipped.name
        listed = copy / _LIST
        given = set(read_json(listed if listed.exists() else _RELEASED))
        files = {name: (shipped / name).read_bytes() for name in _shipped_files(shipped)}
        now_given = set()  # Not the earlier defaults too: a user may go back to one.
        for name, content in files.items():
            outcome = _update(copy, name, content, given)
            if outcome:
                yield f"{copy / name}: {outcome}"
            offered = set(part_digests(name, content).values())
            if (outcome or "").startswith(_NOT_UPDATED):
                offered = given & {*offered, *part_digests(name, (copy / name).read_bytes()).values()}
            now_given |= offered
        write_text(listed, json.dumps(sorted(now_given)))


def part_digests(name: str, content: bytes) -> dict[str, str]:
    """The hash of each part of a bundle's file, whatever its spacing and line ends."""
    parts = _config(name, content) or {"": content.decode(errors="replace").split()}
    return {key: text_digest(json.dumps([name, key, part]))[:10] for key, part in parts.items()}


def _shipped_files(bundle: Path) -> list[str]:
    files = (path.relative_to(bundle) for path in sorted(bundle.rglob("*")) if path.is_file())
    return [file.as_posix() for file in files if file.parts[0] != "models"]


def _update(copy: Path, name: str, new: bytes, given: set[str]) -> str | None:
    path = copy / name
    old = path.read_bytes() if path.exists() else new
    new_digests = part_digests(name, new)
    edited = [
        key
        for key, digest in part_digests(name, old).items()
        if digest not in given and digest != new_digests.get(key)
    ]
    if not edited:
        _write(path, new)
        return None
    if not _config(name, new) and new_digests[""] in given:
        return None
    ours, theirs = _config(name, new), _config(name, old)
    edits = {key: theirs[key] for key in edited if key in theirs}
    changed_by_both = {key for key in edited if key in new_digests and new_digests[key] not in given}
    # A part that the user took out, with every reference to it, stays out.
    removed = _references(ours) - _references(ours | edits) - theirs.keys()
    ours = {key: part for key, part in ours.items() if key not in removed}
    if not (ours and theirs) or _clashes(ours, edits, changed_by_both):
        _write(beside := path.with_name(f"{path.name}.new"), new)
        return f"{_NOT_UPDATED}, as your edits do not fit. It still works; the new one is {beside.name}"
    if ours | edits == theirs:
        return None
    aside = keep_aside(copy, [path])
    write_text(path, json.dumps(ours | edits, indent=2, ensure_ascii=False) + "\n")
    return f"updated, with your {', '.join(edits)} kept. The earlier file is in {aside}"


def _clashes(shipped: dict[str, Any], edits: dict[str, Any], changed_by_both: set[str]) -> bool:
    """A setting fits whatever became of its default. Wiring must be unchanged here, and still connect."""
    merged = shipped | edits
    used = _references(merged)
    return (
        any(not (_is_setting(shipped[key]) and _is_setting(edits[key])) for key in changed_by_both)
        or any(key not in used and not key.startswith(("_desc", "imports")) for key in edits.keys() - shipped)
        or not used <= merged.keys()
    )


def _references(config: dict[str, Any]) -> set[str]:
    return set(_REFERENCE.findall(json.dumps(config)))


def _config(name: str, content: bytes) -> dict[str, Any]:
    """Empty for a file that is no config, or that an edit has broken."""
    try:
        config = json.loads(content) if name.endswith(".json") else {}
    except ValueError:
        return {}
    return config if isinstance(config, dict) else {}


def _is_setting(part: Any) -> bool:
    return not isinstance(part, dict | list) and not str(part).startswith(("$", "@", "%"))


def _write(path: Path, content: bytes) -> None:
    with written_whole(path) as scratch:
        scratch.write_bytes(content)
