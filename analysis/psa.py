"""PSA as people write it in a manifest, and its density in the gland."""

import logging
import re

_PSA = re.compile(r"(\d{1,5}(?:[.,]\d+)?|[.,]\d+)\s*(?:ng/ml|[uµμ]g/l)?", re.IGNORECASE)
_THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2},\d{3}")
_UNKNOWN = {"", "-", "?", "na", "n/a", "#n/a", "nan", "none", "null", "unknown"}

logger = logging.getLogger(__name__)


def psa_fields(case_id: str, cell: str, gland_ml: float) -> dict[str, float | None]:
    """`psa` in ng/mL and `psa_density` in ng/mL per mL of gland. Both are `None` if the PSA is not known."""
    written = _PSA.fullmatch(cell.strip())
    if written and not _THOUSANDS_OR_DECIMALS.fullmatch(written[1]):
        psa = float(written[1].replace(",", "."))
        return {"psa": psa, "psa_density": round(psa / gland_ml, 3) if gland_ml else None}
    if cell.strip().lower() not in _UNKNOWN:
        logger.warning("%s has no PSA density: its psa is %r; write ng/mL as in 7.5", case_id, cell[:40])
    return {"psa": None, "psa_density": None}
