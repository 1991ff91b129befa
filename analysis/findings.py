"""A finding, as a reader gets it."""

from typing import Any

import numpy as np
from scipy import special

from analysis.masks import Region
from analysis.prepared import PreparedStudy


def describe_finding(region: Region, log_odds: np.ndarray, study: PreparedStudy) -> dict[str, Any]:
    """Its entry in `findings.json`."""
    return {
        "probability": float(special.expit(region.values(log_odds).max())),
        "volume_mm3": region.size * study.grid.voxel_mm3,
        "centroid_lps_mm": study.grid.to_lps(region.indices.mean(axis=0)).round(2).tolist(),
    }
