"""The zone in which each finding lies. Gland masks rarely have zones, so the shipped finder draws them."""

from typing import Any

import numpy as np

from analysis.masks import Region
from analysis.prepared import PreparedStudy
from analysis.verdict import Explain
from cspca.data.volume import Volume
from cspca.glands.shipped import shipped_finder


def with_zones(study: PreparedStudy, further: Explain | None = None) -> Explain:
    """Adds `zone` to each finding, before any `further` fields. A study with no finding costs nothing."""

    def explain(regions: list[Region]) -> list[dict[str, Any]]:
        if not regions:
            return []
        peripheral = shipped_finder().peripheral_zone(Volume(study.signal["t2w"], study.grid, "the T2W"))
        fields = further(regions) if further else [{}] * len(regions)
        zones = (_zone(region.within(study.gland).values(peripheral)) for region in regions)
        return [{"zone": zone} | others for zone, others in zip(zones, fields, strict=True)]

    return explain


def _zone(is_peripheral: np.ndarray) -> str:
    """That of most of a finding's voxels in the gland."""
    if not is_peripheral.size:
        return "outside"
    return "peripheral" if is_peripheral.mean() >= 0.5 else "transition"
