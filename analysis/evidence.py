"""What the evidence head is asked about a region: six contrasts and a class."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from analysis.contrast import contrasts, ring
from analysis.masks import Region
from analysis.prepared import PreparedStudy
from analysis.regions import lesions, mirrored

TARGETS = ("t2w_ring", "t2w_mirror", "adc_ring", "adc_mirror", "hbv_ring", "hbv_mirror")
CLASSES = ("benign", "isup_2", "isup_3_or_higher")
UNGRADED = "cancer"
"""The truth of a lesion of unknown grade, which either cancer class meets."""
VARIANTS = ("mask_only", "image_aware", "context_aware")


@dataclass(frozen=True)
class Setting:
    """The scanned part of a region, and the two references that it is seen against. Any may be empty."""

    region: Region
    ring: Region
    mirror: Region

    @classmethod
    def of(cls, region: Region, study: PreparedStudy, suspect: np.ndarray) -> Self:
        """`suspect` is kept out of the ring: the lesions where they are known, and else the findings.

        The mirror avoids the region alone. If it avoided lesions, no benign region would have one, since
        its other side is the lesion, and the gap would give the class away.
        """
        gland = np.logical_and(study.gland, study.inside)
        mirror = mirrored(region, study.gland, region.full(gland.shape))
        return cls(
            region.within(study.inside),
            ring(region, gland & ~suspect, study.grid.voxel_mm),
            mirror.within(study.inside) if mirror else Region(region.box, np.zeros_like(region.mask)),
        )

    def targets(self, study: PreparedStudy) -> dict[str, float | None]:
        """The measured contrasts; `None` for an empty reference, or a sequence that the study lacks."""
        measured = {
            f"{sequence}_{name}": ratio
            for name, reference in (("ring", self.ring), ("mirror", self.mirror))
            for sequence, ratio in contrasts(study.signal, self.region, reference).items()
        }
        return {name: measured.get(name) for name in TARGETS}


def lesion_class(lesion: Region, lesion_mask: np.ndarray, case_grade: int | None) -> str:
    """A mask's values count as ISUP grades only when the case's stated grade bears them out."""
    if case_grade is None or case_grade < 2:
        return UNGRADED
    values = lesion_mask[lesion_mask > 0]
    if values.min() >= 2 and values.max() == case_grade:
        grade = int(lesion.values(lesion_mask).max())
    elif case_grade == 2 or len(lesions(lesion_mask)) == 1:
        grade = case_grade
    else:
        return UNGRADED  # The case's grade is that of its worst lesion, and nothing says which that is.
    return CLASSES[1 if grade == 2 else 2]
