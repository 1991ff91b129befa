import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from analysis.errors import InputError
from cspca.workflows.best_ranking import BestRanking
from cspca.workflows.losses import CaseLevelLoss
from cspca.workflows.transforms import PADDING
from cspca.workflows.views import Viewd, with_views


def loss_of(refined, label, bare=None, **changed):
    """Voxels of 2 x 1 x 1 mm, so that a detection takes two of them."""
    weights = {"lesion_weight": 1, "dice_weight": 0, "residual_weight": 0}
    settings = {"margin": 10, "softness": 3, "rim_mm": 1} | weights | changed
    zero = torch.zeros_like(refined)
    logits = torch.stack([zero, refined, zero, refined.detach() if bare is None else bare], dim=1)
    return CaseLevelLoss((2, 1, 1), 4, **settings)(logits, label[:, None])


def row(*values):
    return torch.tensor(values).view(1, 1, 1, -1)


def hinge(excess):
    return 3 * math.log1p(math.exp(excess / 3))


def test_a_healthy_study_is_scored_by_its_strongest_voxels_outside_the_padding():
    values, label = row(-9.0, 4, 2, 1, 50), row(0, 0, 0, 0, PADDING)
    assert loss_of(values, label).item() == pytest.approx(hinge(3))


def test_each_lesion_counts_and_its_rim_is_no_false_positive():
    values = row(8.0, 6, 1, 0, 30, -2, -4, 30, 12).requires_grad_()
    loss = loss_of(values, row(1, 1, 1, 1, 0, 0, 0, 0, 1), lesion_weight=4)
    assert loss.item() == pytest.approx(hinge(-3) + 4 * (hinge(10 - 7) + hinge(10 - 12)) / 2)
    loss.backward()
    assert values.grad.sign().flatten().tolist() == [-1, -1, 0, 0, 0, 1, 1, 0, -1]


def test_dice_covers_the_lesion_and_its_rim_alone():
    values, label = row(0.0, 0, 0, 30), row(1, 1, 0, 0)
    added = loss_of(values, label, dice_weight=2) - loss_of(values, label)
    assert added.item() == pytest.approx(2 * (1 - 2 * 1 / (1.5 + 2)), abs=1e-4)


def test_the_residual_is_penalised_outside_the_padding():
    values, label = row(2.0, 4, 99), row(0, 0, PADDING)
    added = loss_of(values, label, torch.zeros_like(values), residual_weight=0.1) - loss_of(values, label)
    assert added.item() == pytest.approx(0.1 * (4 + 16) / 4, abs=1e-5)


def test_a_batch_is_the_mean_of_its_fields_even_if_one_is_all_lesion():
    values, labels = torch.cat([row(1.0, 3), row(5.0, 7)]), torch.cat([row(0, 0), row(1, 1)])
    assert loss_of(values, labels).item() == pytest.approx((hinge(2) + hinge(3)) / 2)


def item(view, case_id="a", without=None):
    inside = np.ones((4, 16, 16), dtype=bool)
    inside[..., :3] = False
    image = torch.randn(3, *inside.shape, generator=torch.Generator().manual_seed(0)) * torch.tensor(inside)
    if without is not None:
        image[without] = 0
    return {
        "view": view,
        "image": image,
        "label": torch.tensor(np.where(inside, 0, PADDING))[None],
        "study": SimpleNamespace(inside=inside),
        "prepared": SimpleNamespace(case=SimpleNamespace(case_id=case_id)),
    }


def viewed(*args, **kwargs):
    return Viewd(shine_through=4, noise=0.2)(item(*args, **kwargs))


def test_the_first_views_are_the_study_and_its_mirror_image():
    for key in ("image", "label"):
        assert torch.equal(viewed(0)[key], item(0)[key])
        assert np.array_equal(viewed(1)[key], item(1)[key].numpy()[..., ::-1])


def test_a_degraded_view_depends_on_its_case_and_number_alone():
    image = viewed(2)["image"]
    assert torch.equal(image, viewed(2)["image"])
    assert not any(torch.equal(image, other["image"]) for other in (viewed(4), viewed(2, "b"), item(2)))


def test_shine_through_mixes_t2w_into_an_hbv_that_stays_normalised():
    given = item(2)
    t2w, hbv, adc = Viewd(shine_through=1e6, noise=0)(given)["image"]
    assert torch.equal(given["image"], item(2)["image"])
    assert torch.equal(torch.stack([t2w, adc]), given["image"][::2])
    assert torch.allclose(hbv, t2w / t2w[..., 3:].std(correction=0), atol=1e-3)


@pytest.mark.parametrize("without", [1, 2])
def test_padding_and_missing_sequences_stay_empty(without):
    view = viewed(3, without=without)
    assert not view["image"][without].any()
    assert torch.equal(view["image"][0] == 0, view["label"][0] == PADDING)


def test_there_must_be_a_view():
    assert with_views([{"a": 1}], 2) == [{"a": 1, "view": 0}, {"a": 1, "view": 1}]
    with pytest.raises(InputError, match="views"):
        with_views([{"a": 1}], 0)


LABELS = np.arange(36) < 14
SEPARATED = np.where(LABELS, 3.0, -3.0) + np.random.default_rng(0).normal(size=36)


def selection_after(*epochs, start_from=None):
    """Each epoch is the tune set's scores. Epoch 0 is the backbone."""
    state = SimpleNamespace(epoch_length=1)
    evaluator = SimpleNamespace(network=torch.nn.Linear(1, 1), state=state, run=lambda: None)
    selection = BestRanking(evaluator, 0.01, start_from)
    for epoch, scores in enumerate(epochs):
        state.metrics = {"auroc": roc_auc_score(LABELS, scores)}
        state.metric_details = {"scores": {"score": list(scores), "label": list(LABELS)}}
        selection.consider(epoch)
    return selection


@given(st.integers(0, 35), st.floats(-100, 100))
def test_no_single_patient_can_cost_a_head_its_place(patient, score):
    changed = SEPARATED.copy()
    changed[patient] = score
    assert selection_after(SEPARATED, changed).epoch == 1


def test_a_head_that_ranks_clearly_worse_is_not_kept():
    shuffled = np.random.default_rng(1).permutation(SEPARATED)
    assert "untrained head is kept" in selection_after(SEPARATED, shuffled).verdict()
    assert selection_after(shuffled, SEPARATED, shuffled).epoch == 1


def test_a_head_in_use_gives_way_only_to_a_better_one():
    assert selection_after(SEPARATED, SEPARATED + 1, start_from="weights").epoch == 0
    assert selection_after(-SEPARATED, SEPARATED, start_from="weights").epoch == 1
