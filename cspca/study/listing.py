"""What a dry run shows: the jobs, and the disk that they need."""

import math
from collections import Counter
from collections.abc import Collection
from typing import Any

from cspca.data.splits import FOLDS
from cspca.study.jobs import EVIDENCE, REFINEMENT, Job
from cspca.study.plan import HELD_OUT, PARAMETERS

_PHANTOM_BYTES = 0.8e6
_PREPARED_BYTES_PER_VOXEL = 15 * 1.2
"""Three sequences and three masks, on a grid that is grown where the gland does not fit."""
_LOGIT_BYTES_PER_VOXEL = 4 * 1.2
_MAP_BYTES_PER_MM3 = 3.0
"""A compressed probability map on a scan with voxels of 0.5 x 0.5 x 3 mm."""
_FEATURE_BYTES_PER_VOXEL = 92
_PICTURE_BYTES = 0.4e6
"""A study's slices for the viewer."""


def listing(jobs: list[Job], finished: Collection[str]) -> str:
    """A line for each job, done or to do, and then a count for each analysis."""
    width = max(len(job.name) for job in jobs)
    lines = [
        f"{'done' if job.name in finished else 'to do':5}  {job.name:{width}}  {', '.join(job.analyses)}"
        for job in jobs
    ]
    lines.append("")
    for name in dict.fromkeys(name for job in jobs for name in job.analyses):
        lines.append(f"{name}: {_counted([job for job in jobs if name in job.analyses])}")
    lines.append(f"In all, with shared jobs counted once: {_counted(jobs)}")
    return "\n".join(lines)


def disk_needed(jobs: list[Job], finished: Collection[str], feature_cache_gb: float) -> dict[str, float]:
    """Bytes by purpose, roughly, for the jobs that are still to do."""
    needed = dict.fromkeys(("prepared studies", "weights", "runs", "features"), 0.0)
    recipes = {job.backbone: _recipe(job) for job in jobs if job.kind != "evaluate" and not job.head}
    features = {}
    for job in (job for job in jobs if job.name not in finished):
        recipe, studies = recipes[job.backbone], job.data.studies
        voxels = math.prod(recipe["field"])
        if job.kind == "prepare":
            drawn = _PHANTOM_BYTES if job.data.phantoms else 0
            a_study = voxels * _PREPARED_BYTES_PER_VOXEL + _PICTURE_BYTES
            needed["prepared studies"] += studies * (a_study + drawn)
        elif job.kind == "train":
            needed["weights"] += 4 * PARAMETERS.get(str(job.backbone), PARAMETERS["migf_nnunet"])
            if job.head and job.shares_features:
                features[job.weights_from] = studies * (1 - 1 / FOLDS) * voxels * _FEATURE_BYTES_PER_VOXEL
        else:
            a_map = voxels * (_LOGIT_BYTES_PER_VOXEL + math.prod(recipe["spacing_mm"]) * _MAP_BYTES_PER_MM3)
            cases = studies / FOLDS if job.cohort == HELD_OUT else studies
            pictures = _PICTURE_BYTES if job.settings.get("viewer", True) else 0
            needed["runs"] += cases * (a_map * (2 if job.bundle == REFINEMENT else 1) + pictures)
    return needed | {"features": min(sum(features.values()), feature_cache_gb * 1e9)}


def disk_line(needed: dict[str, float]) -> str:
    """The bytes `needed` for each purpose, as one line in GB."""
    parts = ", ".join(f"{purpose} {size / 1e9:,.1f}" for purpose, size in needed.items())
    return f"Disk still needed: about {sum(needed.values()) / 1e9:,.1f} GB ({parts})"


def _counted(jobs: list[Job]) -> str:
    trained = Counter(job.bundle for job in jobs if job.kind == "train")
    refinement, evidence = trained.pop(REFINEMENT, 0), trained.pop(EVIDENCE, 0)
    return (
        f"{trained.total()} backbones, {refinement} refinement heads, {evidence} evidence heads, "
        f"{sum(job.kind == 'evaluate' for job in jobs)} evaluations"
    )


def _recipe(job: Job) -> dict[str, Any]:
    """For a backbone's field and spacing. A recipe that does not exist is the bundle's to refuse."""
    config = job.stored_config
    name = job.settings.get("recipe", config["recipe"])
    name = name if str(name) in config["recipes"] else "paper"
    overrides = {
        key.replace("#", "::").removeprefix(f"recipes::{name}::"): v for key, v in job.settings.items()
    }
    return config["recipes"][name] | {key: value for key, value in overrides.items() if _is_triple(value)}


def _is_triple(value: Any) -> bool:
    return isinstance(value, list) and [isinstance(item, int | float) for item in value] == [True] * 3
