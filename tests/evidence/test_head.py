import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from cspca.evidence.examples import PooledRegions, with_plain_opposites
from cspca.evidence.findings import explain_study
from cspca.evidence.losses import EvidenceLoss
from cspca.networks import Backbone, Features
from cspca.networks.evidence import EvidenceHead, EvidenceNetwork
from cspca.workflows.inferer import FieldInferer
from tests.analysis.builders import CANCER, LESION, MIMIC, logit_map, make_study

NAN = math.nan


@pytest.mark.parametrize(
    ("variant", "width", "parameters"),
    [("mask_only", 11, 19_209), ("image_aware", 75, 87_561), ("context_aware", 203, 120_329)],
)
def test_sizes(variant, width, parameters):
    head = EvidenceHead(64, variant)
    assert head.layers[0].in_features == width
    assert sum(each.numel() for each in head.parameters()) == parameters


def test_loss_skips_undefined_contrasts_and_lets_an_ungraded_lesion_be_either_cancer():
    outputs = torch.tensor([[1.0, 9, 9, 9, 9, 3, *np.log([0.2, 0.3, 0.5])]], requires_grad=True)
    loss = EvidenceLoss()(outputs, torch.tensor([[0, NAN, NAN, NAN, NAN, 1, 0, 1, 1]]))
    assert loss.item() == pytest.approx((1 + 4) / 2 - math.log(0.8))
    loss.backward()
    assert outputs.grad[0, :6].tolist() == [1, 0, 0, 0, 0, 2]
    graded = torch.tensor([[*[NAN] * 6, 0, 1, 0]])
    assert EvidenceLoss()(outputs, graded).item() == pytest.approx(-math.log(0.3))


def test_a_missing_input_stands_for_the_training_mean():
    torch.manual_seed(0)
    head, rows = EvidenceHead(2), torch.randn(30, 17) * 4 + 7
    rows[:, 0], rows[:5, 14:] = 1, NAN
    head.fit_scaling(rows)
    filled = rows.where(rows.isfinite(), rows[5:].mean(0))
    assert torch.allclose(head(rows), head(filled), atol=1e-5)


def test_percentiles_count_training_regions_even_where_evidence_saturates():
    head = EvidenceHead(1, "mask_only")
    head.forward = lambda rows: torch.nn.functional.pad(rows, (7, 0))  # The two cancer logits.
    head.fit_reference("lesion", torch.tensor([[30.0, 0], [40, 0], [50, 0], [60, 0]]))
    head.fit_reference("benign", torch.tensor([[-9.0, -9], [35, 0]]))
    outputs = head(torch.tensor([[-20.0, -20], [33, 0], [0, 55]]))
    assert head.percentiles(outputs).tolist() == [[0, 0], [25, 50], [75, 100]]


class Painted(Backbone):
    """Its log-odds are its input's first channel."""

    feature_channels = (3, 3, 3)

    def features(self, image):
        return Features(torch.cat([0 * image[:, :1], image[:, :1]], dim=1), image, image, image)


def explained(study, *peaks):
    torch.manual_seed(0)
    image = torch.from_numpy(logit_map(*peaks)).expand(1, 3, -1, -1, -1)
    inferer = FieldInferer((8, 32, 32), "float32")
    return explain_study(EvidenceNetwork(Painted()), study, image, inferer, 0.5)[1]


def test_findings_hold_the_painted_contrasts_and_owe_nothing_to_the_truth():
    study = make_study([LESION], [MIMIC], likeness=0.5)
    findings = explained(study, (MIMIC, 2), (LESION, 4))
    for finding, likeness in zip(json.loads(json.dumps(findings, allow_nan=False)), (1, 0.5), strict=True):
        expected = {name: likeness * CANCER[name[:3]] for name in finding["measured_contrast"]}
        assert finding["measured_contrast"] == pytest.approx(expected, abs=1e-5)
        assert finding["evidence"] == pytest.approx(sum(list(finding["class_probability"].values())[1:]))
    for lesion in (None, np.ones_like(study.lesion)):
        assert explained(replace(study, lesion=lesion), (MIMIC, 2), (LESION, 4)) == findings


@pytest.mark.parametrize(
    ("box", "sequences", "defined"),
    [
        (np.s_[4:6, 20:26, 21:27], ["t2w", "adc"], {"t2w_ring", "adc_ring"}),
        (LESION, ["t2w"], {"t2w_ring", "t2w_mirror"}),
        (np.s_[0:1, 0:2, 0:2], ["t2w", "hbv", "adc"], set()),
    ],
    ids=["midline", "t2w alone", "far from the gland"],
)
def test_what_cannot_be_measured_is_not_predicted(box, sequences, defined):
    study = make_study()
    study = replace(study, signal={name: study.signal[name] for name in sequences})
    (finding,) = explained(study, (box, 3))
    for group in ("measured_contrast", "predicted_contrast"):
        assert {name for name, ratio in finding[group].items() if ratio is not None} == defined
    assert 0 < finding["evidence"] < 1


def test_a_quiet_study_has_no_findings():
    assert explained(make_study()) == []


def test_the_context_aware_head_also_sees_each_region_face_its_own_ring():
    examples = PooledRegions([], None, EvidenceNetwork(Painted()), FieldInferer((8, 32, 32)))
    examples.inputs, examples.labels = torch.arange(20.0)[None], torch.arange(9.0)[None]
    assert len(with_plain_opposites(examples, "image_aware")) == 1
    real, plain = with_plain_opposites(examples, "context_aware")
    assert (real["image"].tolist(), real["label"].tolist()) == (list(range(20)), list(range(9)))
    assert plain["image"].tolist() == [*range(17), 14, 15, 16]
    assert plain["label"].tolist() == [0, 0, 2, 2, 4, 4, 6, 7, 8]
