"""A case's PSA, and its density in the gland."""

import logging
import math
from collections.abc import Mapping

from analysis.clinical_columns import cell_value, is_blank, meaning

logger = logging.getLogger(__name__)


def psa_fields(case_id: str, strata: Mapping[str, str], gland_ml: float) -> dict[str, float | None]:
    """`psa` in ng/mL and `psa_density` in ng/mL per mL of gland. Both are `None` if `strata` has no PSA."""
    cell = next((cell for heading, cell in strata.items() if meaning(heading) == "psa" and cell), "")
    if not math.isnan(psa := cell_value(cell, "psa")):
        return {"psa": psa, "psa_density": round(psa / gland_ml, 3) if gland_ml else None}
    if not is_blank(cell):
        logger.warning("%s has no PSA density: its psa is %r; write ng/mL as in 7.5", case_id, cell[:40])
    return {"psa": None, "psa_density": None}
