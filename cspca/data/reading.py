"""Reading the files of one study together: what one lacks or leaves open, another may settle."""

from dataclasses import replace

from analysis.errors import InputError
from analysis.prepared import SEQUENCES
from cspca.data.dicom.choice import options
from cspca.data.dicom.series import Catalogue, Series
from cspca.data.dicom.stack import series_grid
from cspca.data.diffusion import can_fit, fitted_adc, high_b_image
from cspca.data.geometry import same_lattice
from cspca.data.images import read_mask, read_shells, read_volume
from cspca.data.manifest import Case
from cspca.data.segments.dicom import choose_masks
from cspca.data.sources import Source
from cspca.data.volume import Volume

MASKS = ("gland", "lesion")


def read_volumes(case: Case, catalogue: Catalogue) -> tuple[dict[str, Volume], list[str]]:
    """By column, with an absent HBV or ADC computed where the other's scan allows; and every fault."""
    volumes: dict[str, Volume] = {}
    faults = []
    for name in (*SEQUENCES, *MASKS):
        try:
            if volume := _read(
                case, name, catalogue, [volumes[sequence] for sequence in SEQUENCES if sequence in volumes]
            ):
                volumes[name] = volume
        except InputError as error:
            faults.append(str(error))
    return volumes, faults + _strangers(volumes)


def t2w_source(case: Case, catalogue: Catalogue) -> Source | None:
    """Of several series that could be the T2W, the one that the masks were drawn on, if that is one."""
    if not (case.t2w and case.t2w.path.exists() and case.t2w.is_dicom):
        return case.t2w
    fitting = options(catalogue(case.t2w.path), case.t2w, "t2w")
    if len(fitting) > 1 and (series := drawn_on(fitting, case)):
        return replace(case.t2w, series=series.uid)
    return case.t2w


def drawn_on(fitting: list[Series], case: Case) -> Series | None:
    """A DICOM mask names its series. Any other shares its voxels, which tells only if the others' differ."""
    named = set()
    for role in MASKS:
        if (source := case.sources.get(role)) is None:
            continue
        try:
            if source.is_dicom:
                uids = set().union(*(mask.referenced_series for mask in choose_masks(source, role)))
                own = {series.uid for series in fitting} & uids
            else:
                mask = read_mask(source, role)
                own = {s.uid for s in fitting if mask.array.any() and same_lattice(mask.grid, series_grid(s))}
        except (InputError, OSError):  # Reading the study names the fault.
            continue
        named |= own if len(own) == 1 else set()
    return next((series for series in fitting if {series.uid} == named), None)


def _read(case: Case, name: str, catalogue: Catalogue, scans: list[Volume]) -> Volume | None:
    source = t2w_source(case, catalogue) if name == "t2w" else case.sources.get(name)
    if source is None:
        return _computed(case, name, catalogue)
    if name in SEQUENCES:
        return read_volume(source, name, catalogue)
    paths = {mask.path.resolve() for mask in (case.gland, case.lesion) if mask}
    return read_mask(source, name, scans, holds_both=bool(case.gland and case.lesion) and len(paths) == 1)


def _computed(case: Case, name: str, catalogue: Catalogue) -> Volume | None:
    other = {"hbv": "adc", "adc": "hbv"}.get(name, "")
    if other not in case.sources:
        return None
    shells = read_shells(case.sources[other], other, catalogue)
    if shells is None or not can_fit(shells.b_values):
        return None
    return fitted_adc(shells) if name == "adc" else high_b_image(shells, Source(case.sources[other].path))


def _strangers(volumes: dict[str, Volume]) -> list[str]:
    """A visit that was split into two studies keeps its frame of reference, so either UID may differ."""
    known = [volume for volume in volumes.values() if volume.identity.study_uid or volume.identity.patient_id]
    faults = []
    for volume in known[1:]:
        first, own = known[0].identity, volume.identity
        if first.patient_id and own.patient_id and first.patient_id != own.patient_id:
            faults.append(f"{volume.name}: is of another patient than {known[0].name}, by its Patient ID")
        elif first.study_uid != own.study_uid and not (
            own.frame_of_reference and own.frame_of_reference == first.frame_of_reference
        ):
            faults.append(f"{volume.name}: is of another study than {known[0].name}, by its UIDs")
    return faults
