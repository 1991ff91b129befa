"""Which segments are the gland and which the lesion, and their union as one mask."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from analysis.errors import InputError
from analysis.grid import Grid
from cspca.data.field import grown_to_cover
from cspca.data.geometry import resampled
from cspca.data.limits import check_voxels
from cspca.data.masks import WARNING
from cspca.data.sources import SEGMENT_MARK, TOGETHER, Source
from cspca.data.volume import Volume

# In order, so that "prostate tumour" is a lesion and "PTV prostate" is neither. The numbers are the
# SNOMED CT codes of the same things.
_ROLES = {
    "no lesion": r"\bnormal|benign|\bbph\b|\bcyst\b|\b[pc]tv|\bno[nt]? (lesion|tum|cancer)",
    "lesion": r"lesion|tumou?r|cancer|carcinom|neoplas|malign|\b(cs ?)?p ?ca\b|\bgtv|\bdil\b|\bipl\b|pi ?rads"
    r"|finding|suspici|abnormal|target|gleason|\bisup\b|\bmass\b"
    r"|\b(52988006|108369006|372087000|4147007|254900004)\b",
    "organ": r"bladder|rectum|seminal|vesic|\bsv\b|urethra|femur|femor|\bbody\b|external|bowel|bulb|nvb"
    r"|neurovasc|muscle|bone|skin|couch|background|\bnodes?\b",
    "gland": r"^(?!.*(margin|\d ?mm\b|\bring\b)).*(prostat|gland|\b(wg|wp|pz|tz|cz|cg|afm?s)\b|peripheral"
    r"|transition|central zone|fibromusc|\b(41216001|279706003|399384005)\b)",
}
_MAX_NAME_LENGTH = 200
_GLAND_WORD = re.compile(
    r"prostat\w*|whole|gland|wg|wp|[ptc]z|cg|afm?s|peripheral|transition(al)?|central|anterior|zone"
    r"|fibromuscular|stroma|of|the|mask|segment(ation)?|\d+"
)


@dataclass(frozen=True)
class Segment:
    """One outline in a mask file. Its voxels are read only when `mask` is called."""

    number: int
    name: str
    code: str
    """The value and meaning of its coded type, if it has one."""
    mask: Callable[[], Volume | None]
    is_automatic: bool = False

    @property
    def role(self) -> str:
        """A key of `_ROLES`, or "" if unknown. Tools set codes by default, so names go first."""
        for words in map(_words, (self.name, self.code)):
            if role := next((role for role, pattern in _ROLES.items() if re.search(pattern, words)), ""):
                return role
        return ""

    @property
    def may_be_lesion(self) -> bool:
        """As "Segment 2" may be, or "left PZ apex"."""
        is_only_gland = all(map(_GLAND_WORD.fullmatch, _words(self.name).split()))
        return not self.role or (self.role == "gland" and not is_only_gland)

    def __str__(self) -> str:
        return f"{self.number} {self.name!r}"


def chosen_mask(segments: Sequence[Segment], source: Source, role: str, *, holds_both: bool) -> Volume:
    """`holds_both` says that the file is given as the gland and as the lesion."""
    chosen = _named(segments, source) if source.segment else _by_role(segments, source, role, holds_both)
    masks = [mask for segment in chosen if (mask := segment.mask())]
    notes = [f"segment {', '.join(map(str, chosen))}" if chosen else "no segment is a lesion"]
    if not source.segment:
        if role == "gland" and masks:
            masks += _cut_out(_union(masks, source), segments)
        if unknown := [
            segment for segment in segments if not segment.role and segment not in chosen and role == "lesion"
        ]:
            notes.append(
                f"{WARNING}segment {_listed(unknown)} is left out, as its name does not say what it is"
            )
    empty = Volume(
        np.zeros((1, 1, 1), np.uint8), Grid((1, 1, 1), (1, 1, 1), (0, 0, 0), (*np.eye(3).flat,)), ""
    )
    return replace(_union(masks, source) if masks else empty, name=str(source), notes=tuple(notes))


def _named(segments: Sequence[Segment], source: Source) -> list[Segment]:
    def called(name: str) -> list[Segment]:
        by_name = [segment for segment in segments if segment.name.casefold() == name.strip().casefold()]
        return by_name or [segment for segment in segments if str(segment.number) == name.strip()]

    found = (
        [called(source.segment)] if called(source.segment) else [*map(called, source.segment.split(TOGETHER))]
    )
    if not all(found):
        raise InputError(f"{source.path}: has no segment {source.segment!r}; it holds {_listed(segments)}")
    return [segment for matches in found for segment in matches]


def _by_role(segments: Sequence[Segment], source: Source, role: str, holds_both: bool) -> list[Segment]:
    if fitting := [segment for segment in segments if segment.role == role]:
        return fitting
    if not (holds_both or any(segment.role for segment in segments)):
        return list(segments)  # The column is all that says what they are.
    if role == "lesion" and holds_both and not any(segment.may_be_lesion for segment in segments):
        return []
    raise InputError(
        f"{source.path}: no segment is known to be the {role} among {_listed(segments)};"
        f" to choose one, end the path in the manifest with {SEGMENT_MARK}NAME"
    )


def _cut_out(gland: Volume, segments: Sequence[Segment]) -> list[Volume]:
    """Where segments may not overlap, drawing a lesion takes its voxels from the gland."""
    around = gland.grid.sub_grid((-1, -1, -1), np.add(gland.grid.shape, 2))
    filled = np.pad(gland.array > 0, 1)
    beside = ndimage.binary_dilation(filled)
    lesions = [mask for segment in segments if segment.role == "lesion" and (mask := segment.mask())]
    placed = [resampled(mask, around, nearest=True) > 0 for mask in lesions]
    return [
        mask for mask, on in zip(lesions, placed, strict=True) if on[beside].any() and not on[filled].any()
    ]


def _union(masks: Sequence[Volume], source: Source) -> Volume:
    grid = min(masks, key=lambda mask: mask.grid.voxel_mm3).grid
    for mask in masks:
        grid = grown_to_cover(grid, mask)
    check_voxels(grid.size, source)
    union = np.any([resampled(mask, grid, nearest=True) for mask in masks], axis=0)
    return replace(masks[0], array=union.astype(np.uint8), grid=grid)


def _words(text: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z][a-z]|\d)", " ", text[:_MAX_NAME_LENGTH]).lower().strip()


def _listed(segments: Sequence[Segment]) -> str:
    return ", ".join(map(str, segments)) or "none"
