"""The zip that travels. It is only ever read into memory, so no name within it becomes a path on disk."""

import hashlib
import json
import lzma
import stat
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

from analysis.errors import InputError
from analysis.files import written_whole
from cspca.data.limits import check_bytes

CHECKSUMS = "checksums.json"
PROVENANCE = "provenance.json"
TENSORS = "tensors/"
MAX_EXPORT_BYTES = 8 * 2**30
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError, ValueError)


def models_member(bundle: str, name: str = "model.pt") -> str:
    """What the archive calls a file of a bundle's `models` folder."""
    return f"bundles/{bundle}/models/{name}"


def write_archive(path: Path, members: Mapping[str, bytes]) -> None:
    """The same members always give the same bytes."""
    listed = {**members, CHECKSUMS: json.dumps(_checksums(members), indent=2, sort_keys=True).encode()}
    with written_whole(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name in sorted(listed):
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (stat.S_IFREG | 0o644) << 16
            # Learned weights hardly compress.
            archive.writestr(
                entry, listed[name], None if name.endswith((".pt", ".pth")) else zipfile.ZIP_DEFLATED
            )


def read_archive(path: Path) -> dict[str, bytes]:
    """Every member, once all have been shown to be as they were exported."""
    with path.open("rb") as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                entries = _checked_entries(archive, path)
                members = {entry.filename: archive.open(entry).read(entry.file_size) for entry in entries}
            stated = json.loads(members.pop(CHECKSUMS, b"null"))
        except InputError:
            raise
        except _DAMAGE as error:
            raise InputError(f"{path}: is truncated, damaged or not a zip ({error})") from error
    if not isinstance(stated, dict) or PROVENANCE not in stated:
        raise InputError(f"{path}: was not written by `cspca export`")
    found = _checksums(members)
    for name in sorted(stated.keys() | found.keys()):
        if name not in stated or stated[name] != found.get(name):
            fault = "added" if name not in stated else "changed" if name in found else "removed"
            raise InputError(f"{path}: {name!r} was {fault} after the export; ask for the file again")
    return members


def _checked_entries(archive: zipfile.ZipFile, path: Path) -> list[zipfile.ZipInfo]:
    entries = archive.infolist()
    check_bytes(sum(entry.file_size for entry in entries), MAX_EXPORT_BYTES, f"{path}, unpacked")
    for entry in entries:
        name = PureWindowsPath(entry.filename)  # It knows both kinds of slash, and drives.
        if name.anchor or ".." in name.parts or stat.S_ISLNK(entry.external_attr >> 16):
            raise InputError(f"{path}: {entry.filename!r} points outside the export's folder")
    if len(set(archive.namelist())) < len(entries):
        raise InputError(f"{path}: holds two members of one name, so it was changed after the export")
    return [entry for entry in entries if not entry.is_dir()]


def _checksums(members: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in members.items()}
