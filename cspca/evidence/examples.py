"""The lesions and benign regions that the head learns from, pooled once."""

from typing import Any

import numpy as np
import torch
from monai.data import DataLoader, Dataset
from torch import Tensor
from tqdm import tqdm

from analysis.evidence import CLASSES, TARGETS, UNGRADED
from analysis.region_table import lesion_voxels, lesions_and_mirrors
from cspca.evidence.pooling import KeepFeatures
from cspca.evidence.regions import input_width, measure, scanned, true_class
from cspca.networks.evidence import GEOMETRY_WIDTH, EvidenceNetwork, split_outputs
from cspca.workflows.feature_cache import FeatureCache
from cspca.workflows.inferer import FieldInferer
from cspca.workflows.transforms import one_study


class PooledRegions(torch.utils.data.Dataset):
    """`data` and `transform` are those of a dataset of studies; the items are the regions of those studies.

    An item's `image` is the head's input. Its `label` is the six contrasts, NaN where undefined, followed
    by 1 for each class that it may be.
    """

    def __init__(
        self,
        data: list[dict[str, Any]],
        transform: Any,
        network: EvidenceNetwork,
        inferer: FieldInferer,
        num_workers: int = 0,
        cache: FeatureCache | None = None,
    ) -> None:
        cancers = Dataset([item for item in data if item["prepared"].label], transform)
        studies = DataLoader(cancers, num_workers=num_workers, collate_fn=one_study)
        inputs, labels = [torch.empty(0, input_width(network.backbone.feature_channels[1]))], []
        keeper = KeepFeatures(inferer, cache)
        for item in tqdm(studies, desc="Pooling features", unit="study"):
            study, grade = item["study"], item["prepared"].case.grade
            if named := scanned(lesions_and_mirrors(study), study):
                keeper(item["image"].to(network.provenance.device), network)
                measured = measure(
                    [example.region for example in named], study, keeper.features, lesion_voxels(study)
                )
                inputs.append(measured.inputs)
                for example, contrasts in zip(named, measured.contrasts, strict=True):
                    labels.append([*contrasts.values(), *_allowed(true_class(example, study, grade))])
        self.inputs = torch.cat(inputs)
        self.labels = torch.from_numpy(np.array(labels, np.float32).reshape(-1, len(TARGETS) + len(CLASSES)))

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int | slice) -> dict[str, Tensor]:
        return {"image": self.inputs[index], "label": self.labels[index]}

    def inputs_of(self, kind: str) -> Tensor:
        _, allowed = split_outputs(self.labels)
        return self.inputs[allowed[:, 0] == (kind == "benign")]


def with_plain_opposites(examples: PooledRegions, variant: str) -> torch.utils.data.Dataset:
    """For the head that sees mirrors, each region once more, with its ring standing in for its mirror.

    Every benign region faces a cancer. From those alone the head learns that a region which faces ordinary
    tissue is not benign, and gives ordinary tissue high evidence.
    """
    if variant != "context_aware":
        return examples
    inputs, labels = examples.inputs.clone(), examples.labels.clone()
    _, ring, mirror = inputs[:, GEOMETRY_WIDTH:].chunk(3, dim=1)
    mirror.copy_(ring)
    for column, name in enumerate(TARGETS):
        labels[:, column] = labels[:, TARGETS.index(name.replace("mirror", "ring"))]
    return examples + Dataset([{"image": x, "label": y} for x, y in zip(inputs, labels, strict=True)])


def _allowed(truth: str) -> list[bool]:
    return [name == truth or (truth == UNGRADED and name != CLASSES[0]) for name in CLASSES]
