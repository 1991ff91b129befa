"""A folder, a zip or a single file, seen as named files."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, BinaryIO, cast

from pydicom import Dataset
from pydicom.filereader import read_dataset, read_preamble
from pydicom.uid import DeflatedExplicitVRLittleEndian

from analysis.errors import InputError, WriteError
from cspca.data.limits import MAX_ARCHIVE_BYTES, MAX_DICOM_FILE_BYTES, check_bytes
from cspca.data.sources import files_below

_DEFLATED_CHUNK_BYTES = 2**14  # Inflates to 17 MB at most.


def is_zip(path: Path) -> bool:
    """Judged by the suffix alone, so a damaged zip counts too."""
    return path.suffix.lower() == ".zip" and path.is_file()


@contextmanager
def named_if_damaged(path: Path) -> Iterator[None]:
    """Blame the DICOM file for what fails in this block, unless the fault is the machine's."""
    try:
        yield
    except (InputError, MemoryError, WriteError):
        raise
    except Exception as error:  # pydicom parses lazily, and each decoder has errors of its own.
        cause = "".join(str(error).strip().splitlines()[-1:])
        raise InputError(f"{path}: is truncated or damaged ({cause})") from error


def checked_file_meta(stream: IO[bytes], what: Path) -> Dataset:
    """A deflated file is measured here: it declares no size, and pydicom inflates it whole for any header."""
    stream.seek(0)
    read_preamble(cast(BinaryIO, stream), force=True)
    meta = read_dataset(cast(BinaryIO, stream), False, True, stop_when=lambda tag, *_: tag.group != 2)
    if meta.get("TransferSyntaxUID") == DeflatedExplicitVRLittleEndian:
        inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
        while not inflater.eof and (chunk := stream.read(_DEFLATED_CHUNK_BYTES)):
            size += len(inflater.decompress(chunk))
            check_bytes(size, MAX_DICOM_FILE_BYTES, f"{what}, unpacked so far")
    return meta


class Container:
    """Archives are read in place, so no name within one ever becomes a path on disk."""

    def __init__(self, path: Path, archive: zipfile.ZipFile | None) -> None:
        self.path = path
        self._archive = archive

    def names(self) -> list[str]:
        if self._archive:
            return sorted(entry.filename for entry in self._archive.infolist() if not entry.is_dir())
        if self.path.is_dir():
            return [file.relative_to(self.path).as_posix() for file in files_below(self.path)]
        return [""]

    def open(self, name: str) -> IO[bytes]:
        return self._archive.open(name) if self._archive else (self.path / name).open("rb")

    def check_size(self, name: str) -> None:
        size = self._archive.getinfo(name).file_size if self._archive else (self.path / name).stat().st_size
        check_bytes(size, MAX_DICOM_FILE_BYTES, self.path / name)


@contextmanager
def opened(path: Path) -> Iterator[Container]:
    """The files at `path`. A zip is read in place, and closed after the block."""
    if not is_zip(path):
        yield Container(path, None)
        return
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise InputError(
            f"{path}: cannot be opened; the zip may be truncated or damaged ({error})"
        ) from error
    with archive:
        entries = archive.infolist()
        check_bytes(sum(entry.file_size for entry in entries), MAX_ARCHIVE_BYTES, f"{path}, unpacked")
        if any(entry.flag_bits & 1 for entry in entries):
            raise InputError(f"{path}: is protected by a password; unpack it first")
        yield Container(path, archive)
