"""Findings and the gland as coded content. A term that the standard's tables lack has a private code."""

from typing import Any

from highdicom import sr
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from analysis.psa import psa_fields
from cspca.data.manifest import Case
from cspca.results.dicom.segmentation import Segment
from cspca.results.dicom.source import SourceImages


def private(value: str, meaning: str) -> Code:
    """A code in cspca's own scheme."""
    return Code(value.upper(), "99CSPCA", meaning)


_SIDES = {"left": codes.SCT.Left, "right": codes.SCT.Right, "midline": codes.SCT.Midline}
_LEVELS = {
    "apex": private("apex", "Apex"),
    "mid": private("mid", "Mid-gland"),
    "base": private("base", "Base"),
}
_ZONES = {
    "peripheral": codes.SCT.PeripheralZoneOfTheProstate,
    "transition": codes.SCT.TransitionZoneOfTheProstate,
    "outside": private("outside", "Outside the prostate"),
}
_CLASSES = {
    "benign": private("p_benign", "Probability of benign"),
    "isup_2": private("p_isup_2", "Probability of ISUP 2"),
    "isup_3_or_higher": private("p_isup_3", "Probability of ISUP 3 or higher"),
}
_REFERENCES = {"ring": "the surrounding tissue", "mirror": "the other side"}
_MILLILITRES, _NG_PER_ML = Code("ml", "UCUM", "ml"), Code("ng/ml", "UCUM", "ng/ml")
_NG_PER_ML2 = Code("ng/ml/ml", "UCUM", "ng/ml/ml")


def study_measurements(case: Case, count: int, gland_ml: float) -> list[Any]:
    """The number of findings and the gland's volume, and PSA and its density if known."""
    known = psa_fields(case.case_id, case.strata, gland_ml)
    return _measured(
        (private("findings", "Number of findings"), count, codes.UCUM.NoUnits),
        (private("gland_volume", "Gland volume"), gland_ml, _MILLILITRES),
        (Code("2857-1", "LN", "Prostate Specific Antigen"), known["psa"], _NG_PER_ML),
        (codes.LN.ProstateSpecificAntigenDensity, known["psa_density"], _NG_PER_ML2),
    )


def finding_measurements(segment: Segment, source: SourceImages) -> list[Any]:
    """Its size, probability, ADC and image number, and its evidence if it has any."""
    finding, units = segment.finding, codes.UCUM
    header, frame = source.image_at(finding["slice"])
    image = sr.SourceImageForMeasurement(
        header.SOPClassUID, header.SOPInstanceUID, [frame] if frame else None
    )
    measurements = [
        sr.Measurement(codes.SCT.Volume, round(segment.volume_mm3, 2), units.CubicMillimeter),
        sr.Measurement(codes.DCM.CertaintyOfFinding, _percent(finding["probability"]), units.Percent),
        sr.Measurement(
            codes.SCT.LongAxis, finding["diameter_mm"], units.Millimeter, referenced_images=[image]
        ),
    ]
    if finding["adc_mean"] is not None:
        adc = codes.DCM.ApparentDiffusionCoefficient, finding["adc_mean"], units.SquareMicrometerPerSecond
        measurements.append(sr.Measurement(*adc, derivation=codes.SCT.Mean))
    return measurements + _measured(
        (private("share_in_gland", "Share in the gland"), _percent(finding["share_in_gland"]), units.Percent),
        # A viewer shows this number, and not the slice's place in the stack.
        (private("image_number", "T2W image number"), frame or header.get("InstanceNumber"), units.NoUnits),
        *(_evidence(finding) if "evidence" in finding else ()),
    )


def finding_places(finding: dict[str, Any]) -> list[Any]:
    """Its side and level, and its zone if that is known."""
    rows = [
        (codes.SCT.Laterality, _SIDES[finding["side"]]),
        (private("level", "Level"), _LEVELS[finding["level"]]),
    ]
    if "zone" in finding:
        rows.append((private("zone", "Zone"), _ZONES[finding["zone"]]))
    return [sr.QualitativeEvaluation(*row) for row in rows]


def _evidence(finding: dict[str, Any]) -> list[tuple[Code, float, Code]]:
    """The evidence head's reason."""
    percent = codes.UCUM.Percent
    rows = [(private("evidence", "Evidence of cancer"), _percent(finding["evidence"]), percent)]
    rows += [(_CLASSES[name], _percent(p), percent) for name, p in finding["class_probability"].items()]
    for kind in ("measured", "predicted"):
        for target, ratio in finding[f"{kind}_contrast"].items():
            sequence, reference = target.split("_")
            meaning = f"{kind.capitalize()} {sequence.upper()} contrast to {_REFERENCES[reference]}"
            if ratio is not None:
                rows.append((private(f"{kind[0]}_{target}", meaning), round(ratio, 3), codes.UCUM.Ratio))
    return rows


def _measured(*rows: tuple[Code, float | None, Code]) -> list[Any]:
    """From names, values and units. What is unknown is left out."""
    return [sr.Measurement(name, value, unit) for name, value, unit in rows if value is not None]


def _percent(share: float) -> float:
    return round(100 * share, 4)
