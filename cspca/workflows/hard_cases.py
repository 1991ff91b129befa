"""Finding the studies on which a backbone makes the mistakes that its head should learn from."""

import logging

import torch
from monai.data import Dataset
from monai.inferers import Inferer
from tqdm import tqdm

from analysis.verdict import Decision
from cspca.networks import RefinedNetwork
from cspca.workflows.inferer import lesion_maps
from cspca.workflows.settings import number_between

logger = logging.getLogger(__name__)


@torch.no_grad()
def find_hard_cases(
    dataset: Dataset,
    network: RefinedNetwork,
    inferer: Inferer,
    above: float,
    min_volume_mm3: float,
    with_cancers: bool = False,
) -> list[int]:
    """The indices of the studies where the bare backbone has a false positive `above` a probability.

    `with_cancers` adds every study with a cancer, whatever the backbone makes of it.
    """
    threshold = number_between("false_positive_above", above, 0, 1)
    hard = []
    for index in tqdm(range(len(dataset)), desc="Finding false positives", unit="study"):
        if with_cancers and dataset.data[index]["prepared"].label:
            hard.append(index)
            continue
        item = dataset[index]
        logits = inferer(item["image"][None].to(network.provenance.device), network.bare_logits)
        decision = Decision(threshold, min_volume_mm3, item["preparation"].findings_within_mm)
        regions = decision(lesion_maps(logits)[0], item["study"]).regions
        if any(not (region.values(item["label"][0].numpy()) > 0).any() for region in regions):
            hard.append(index)
    kind = "views have a cancer or" if with_cancers else "studies have"
    logger.info("%d of %d training %s a false positive above %g.", len(hard), len(dataset), kind, above)
    return hard
