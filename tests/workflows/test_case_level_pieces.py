import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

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


def selection_after(*epochs):
    """Each epoch is its output weight and AUROC. The backbone's AUROC is 0.8; above 0.6, a cancer is lost."""
    output = torch.nn.Linear(1, 1, bias=False)
    network = torch.nn.ModuleDict({"head": torch.nn.ModuleDict({"output": output})})
    state = SimpleNamespace(epoch_length=1, metric_details={"scores": {}})

    def run():
        sensitivity = 0.9 if output.weight.item() > 0.6 else 1
        state.metrics = {"auroc": auroc, "sensitivity": sensitivity, "specificity": output.weight.item()}

    selection = BestRanking(SimpleNamespace(network=network, state=state, run=run), sensitivity_loss=0.01)
    for epoch, (weight, auroc) in enumerate([(0, 0.8), *epochs]):  # noqa: B007
        torch.nn.init.constant_(output.weight, weight)
        selection.consider(epoch)
        assert output.weight.item() == weight
    return selection


@pytest.mark.parametrize(
    ("epochs", "kept", "weight", "words"),
    [
        ([(0.25, 0.9), (0.5, 0.85)], 1, 0.25, "100% of the residual"),
        ([(0.25, 0.9), (0.5, 0.9)], 2, 0.5, "from 0.800 to 0.900"),
        ([(1, 0.9)], 1, 0.5, "50% of the residual"),
        ([(4, 0.9)], 0, 0, "untrained head is kept"),
        ([(0.5, 0.7)], 0, 0, "untrained head is kept"),
    ],
)
def test_the_best_ranking_is_kept_with_as_much_residual_as_loses_no_cancer(epochs, kept, weight, words):
    selection = selection_after(*epochs)
    assert (selection.epoch, selection.parameters["head.output.weight"].item()) == (kept, weight)
    assert words in selection.verdict()
