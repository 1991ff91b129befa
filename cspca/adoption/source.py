"""What every kind of source is read into, and what the user may have to add."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from analysis.errors import InputError
from analysis.prepared import SEQUENCES
from cspca.data.layouts.nnunet import sequence_named
from cspca.networks.design import Design

BACKBONE, FINDER = ROLES = ("backbone", "gland_finder")
_LESION = re.compile(r"lesion|cancer|tumou?r|pca|isup|gleason|rads")
_GLAND = re.compile(r"prostate|gland|zone|peripheral|transition|central|\b(pz|tz|cg|cz|wg|afs)\b")
_NEIGHBOUR = re.compile(r"bladder|rect|vesicle|urethra|\bsv\b|bundle|fem|bulb")


@dataclass(frozen=True)
class Choices:
    """The options of `cspca adopt`. `None` leaves one to the source."""

    role: str | None = None
    channels: Sequence[str] | None = None
    labels: Sequence[str] | None = None
    orientation: str | None = None
    folds: Sequence[str] | None = None
    splits: Path | None = None
    dataset: Path | None = None
    licence: str | None = None
    demo: bool | None = None
    weights: Sequence[Path] | None = None
    normalisation: Sequence[str] | None = None
    spacing_mm: Sequence[float] | None = None
    window: Sequence[int] | None = None
    activation: str | None = None
    decoder_layers: Sequence[str] | None = None

    def refuse(self, names: Sequence[str], source: Path) -> None:
        """Stop at any of these options that was given."""
        for name in names:
            if getattr(self, name) is not None:
                raise InputError(f"--{name} would have no effect, as {source} settles that itself")


OWN_NETWORKS_ONLY = ("weights", "normalisation", "spacing_mm", "window", "activation")


@dataclass(frozen=True)
class SourceModel:
    """A source as it was understood, before its weights are read."""

    design: Design
    """Still without the layers for the heads."""
    role: str
    files: list[Path]
    """One for each fold."""
    entry: str | None
    """Where a file keeps its state dict, if that is known."""
    meanings: list[str]
    """The names of the outputs that count."""
    decoder_layers: Sequence[str] | None = None
    trained_on: list[list[str]] = field(default_factory=list)
    """For each fold, the ids of its training cases, if they are known."""
    images: Mapping[str, Path] = field(default_factory=dict)
    """The T2W of each of those cases that was found."""
    case_count: int = 0
    """The size of its dataset, if it says."""


def choose_channels(names: Sequence[str], given: Sequence[str] | None, file: Path) -> tuple[str, ...]:
    """The sequence behind each of a model's inputs."""
    found = list(given or (sequence_named(name, beside_others=len(names) > 1) for name in names))
    if len(set(found) & set(SEQUENCES)) == len(found) == len(names):
        return tuple(found)
    problem = f"--channels {' '.join(given)} does not fit" if given else "cannot tell which sequences are"
    raise InputError(
        f"{file}: {problem} its inputs ({', '.join(names)}). Name each in order with --channels, from "
        f"{', '.join(SEQUENCES)}. A model that needs any other input can come in by `cspca import-maps`"
    )


def choose_outputs(names: Mapping[int, str], choices: Choices, file: Path) -> tuple[str, list[int]]:
    """The model's role, and the outputs that mean lesion or gland. `names` leaves out the background."""
    words = {output: re.sub(r"[\W_]+", " ", name.lower()) for output, name in names.items()}
    listed = ", ".join(f"{output} {name}" for output, name in names.items())
    if choices.labels:
        known = {label: output for output, name in names.items() for label in (str(output), name)}
        if unknown := [label for label in choices.labels if label not in known]:
            raise InputError(f"{file}: has no output {unknown[0]!r}; it has {listed}")
        words = {known[label]: words[known[label]] for label in choices.labels}
    lesion = [output for output, text in words.items() if _LESION.search(text)]
    rest = {output: text for output, text in words.items() if output not in lesion}
    neighbours = [output for output, text in rest.items() if _NEIGHBOUR.search(text)]
    gland = [output for output, text in rest.items() if _GLAND.search(text) and output not in neighbours]
    unnamed = rest.keys() - {*gland, *neighbours}
    role = choices.role or (BACKBONE if lesion else FINDER if gland else None)
    if role is None:
        raise InputError(
            f"{file}: cannot tell whether its outputs ({listed}) are lesions or the gland. "
            f"Say which with --role {BACKBONE} or --role {FINDER}"
        )
    if choices.labels or (len(words) == 1 and unnamed):
        return role, sorted(words)
    if role == FINDER and gland and not unnamed:
        return role, sorted(gland + lesion)
    if role == BACKBONE and len(lesion) == 1 and not unnamed:
        return role, lesion
    meaning = "significant cancer" if role == BACKBONE else "the gland"
    raise InputError(f"{file}: which of its outputs ({listed}) mean {meaning}? Name them with --labels")


def choose_folds(files: Mapping[str, Path], choices: Choices, folder: Path) -> dict[str, Path]:
    """By default every numbered fold, as the sources' own programs take them."""
    if absent := [fold for fold in choices.folds or () if fold not in files]:
        raise InputError(f"{folder}: has no trained fold {absent[0]}; it has {', '.join(sorted(files))}")
    chosen = set(choices.folds or [fold for fold in files if fold.isdigit()] or files)
    return {fold: files[fold] for fold in sorted(chosen, key=lambda fold: (len(fold), fold))}


def stated_licence(folder: Path, stated: Any = None) -> str:
    """What a source's description says, and its licence files."""
    files = sorted(folder.glob("[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*")) + sorted(folder.glob("docs/*license.txt"))
    texts = [file.read_text(encoding="utf-8", errors="replace") for file in files if file.is_file()]
    return "\n\n".join(filter(None, [stated if isinstance(stated, str) else "", *texts]))
