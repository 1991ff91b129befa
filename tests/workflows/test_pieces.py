"""Losses, transforms, the inferer, schedules and selection rules, against hand-worked values."""

import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from analysis.errors import InputError
from cspca.data.preparation import Preparation
from cspca.networks import Backbone
from cspca.workflows.handlers import warm_up_and_decay
from cspca.workflows.inferer import FieldInferer, field_slices
from cspca.workflows.losses import BackboneLoss, RefinementLoss
from cspca.workflows.selection import BestDetection, MostSpecific
from cspca.workflows.settings import flag
from cspca.workflows.transforms import NormaliseSequencesd, RandModalityDropoutd

LABEL = torch.tensor([1, 0, -1]).view(1, 1, 1, 1, 3)


def logits(*probabilities):
    lesion = torch.tensor(probabilities).logit().view(1, 1, 1, 1, -1)
    return torch.cat([torch.zeros_like(lesion), lesion], dim=1)


def test_backbone_loss_by_hand_ignores_padding():
    dice = 1 - 2 * 0.8 / (0.8 + 0.4 + 1)
    focal = -(0.9 * 0.2**2 * math.log(0.8) + 0.1 * 0.4**2 * math.log(0.6)) / 2
    assert BackboneLoss(2, 0.9)(logits(0.8, 0.4, 0.99), LABEL).item() == pytest.approx(dice + focal, abs=1e-4)


def test_a_coarser_output_counts_half_and_sees_a_lesion_in_any_of_its_voxels():
    label = torch.tensor([1, 0, 0, -1]).view(1, 1, 1, 1, 4)
    loss, fine, coarse = BackboneLoss(0, 0.5, 10), logits(0.8, 0.4, 0.1, 0.99), logits(0.7, 0.2)
    by_hand = 1 - 2 * 0.7 / (0.7 + 0.2 + 1) - 5 * (math.log(0.7) + math.log(0.8)) / 2
    assert (loss([fine, coarse], label) - loss(fine, label)).item() == pytest.approx(by_hand / 2, abs=1e-4)


def test_refinement_loss_by_hand_ignores_padding():
    refined = logits(0.8, 0.4, 0.99)
    bare = refined - torch.tensor([1.0, 3.0, 50.0])
    focal = -(0.9 * 0.2**2 * math.log(0.8) + 0.1 * 0.4**2 * math.log(0.6)) / 2
    loss = RefinementLoss(2, 0.9, 0.1)(torch.cat([refined, bare], dim=1), LABEL)
    assert loss.item() == pytest.approx(focal + 0.1 * (1 + 9) / 2, abs=1e-5)


def test_normalisation_orders_channels_by_name_and_leaves_padding_out():
    signal = {"adc": [1500, 4000, 9], "hbv": [30, 10, 999], "t2w": [100, 300, 999]}
    study = SimpleNamespace(
        signal={name: np.float32([[values]]) for name, values in signal.items()},
        inside=np.array([[[True, True, False]]]),
        gland=np.ones((1, 1, 3), dtype=bool),
    )
    image = NormaliseSequencesd()({"study": study, "preparation": Preparation()})["image"]
    assert image[:, 0, 0].tolist() == [[-1, 1, 0], [1, -1, 0], [0.5, 1, 0]]


def test_modality_dropout_never_drops_all_three():
    dropout = RandModalityDropoutd(0.3).set_random_state(0)
    kept = Counter(int(dropout({"image": torch.ones(3, 1, 1, 1)})["image"].sum()) for _ in range(4000))
    assert kept[0] == 0
    assert kept[3] / 4000 == pytest.approx(0.7**3 / (1 - 0.3**3), abs=0.025)


@given(st.tuples(st.integers(4, 11), st.integers(8, 20), st.integers(8, 20)))
def test_larger_studies_are_covered_by_the_same_fields_in_training_and_inference(shape):
    image, seen = torch.randn(1, 3, *shape), []

    def network(field):
        seen.append(field)
        return 2 * field[:, :2]

    torch.testing.assert_close(FieldInferer((4, 8, 8), "float32")(image, network), 2 * image[:, :2])
    for field, box in zip(seen, field_slices(shape, (4, 8, 8)), strict=True):
        assert torch.equal(field, image[(..., *box)])
        assert field.shape[2:] == (4, 8, 8)


@pytest.mark.parametrize(
    ("power", "expected"),
    [(0, [1 / 4, 2 / 4, 3 / 4, 1, 1, 1]), (1, [1 / 4, 5 / 12, 1 / 2, 1 / 2, 1 / 3, 1 / 6])],
)
def test_learning_rate_schedule(power, expected):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    schedule, rates = warm_up_and_decay(optimizer, 2, 3, warmup_epochs=2, decay_power=power), []
    for _ in range(6):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    assert rates == pytest.approx(expected)


def kept_epoch(make_rule, history):
    state = SimpleNamespace(epoch_length=1, metrics=None, metric_details={"scores": {"score": []}})
    rule = make_rule(SimpleNamespace(state=state, network=torch.nn.Linear(1, 1), run=lambda: None))
    for epoch, state.metrics in enumerate(history):
        rule.consider(epoch)
    return rule.epoch


@pytest.mark.parametrize(
    ("points", "epoch"),
    [
        ([(0.94, 0.4), (0.93, 0.5), (0.92, 0.9), (0.94, 0.5)], 1),
        ([(0.94, 0.4), (0.94, 0.4), (0.5, 1.0)], 0),
        ([(math.nan, 0.4), (math.nan, 1.0)], 0),
    ],
)
def test_head_keeps_the_most_specific_epoch_that_holds_sensitivity(points, epoch):
    history = [
        {"sensitivity": sensitivity, "specificity": specificity} for sensitivity, specificity in points
    ]
    assert kept_epoch(lambda evaluator: MostSpecific(evaluator, 0.01), history) == epoch


@pytest.mark.parametrize(("values", "epoch"), [([0.2, 0.7, 0.6], 1), ([math.nan] * 3, 2)])
def test_backbone_keeps_its_best_epoch_or_else_its_last(values, epoch):
    assert kept_epoch(BestDetection, [{"detection": value} for value in values]) == epoch


def test_a_backbones_kept_epoch_includes_shared_layers_and_running_statistics():
    network = Backbone()
    network.first = network.again = torch.nn.BatchNorm1d(1)
    state = SimpleNamespace(
        epoch_length=1, metrics={"detection": 1}, metric_details={"scores": {"score": []}}
    )
    rule = BestDetection(SimpleNamespace(state=state, network=network, run=lambda: None))
    rule.consider(1)
    network.first(torch.tensor([[5.0], [7.0]]))
    assert rule.parameters.keys() == network.state_dict().keys()
    assert rule.parameters["again.running_mean"] == 0 != network.again.running_mean


def test_false_typed_on_the_command_line_is_false():
    assert [flag("x", value) for value in ("false", "False", False, 0, "true", True)] == [0, 0, 0, 0, 1, 1]
    with pytest.raises(InputError, match="--x must be true or false"):
        flag("x", "maybe")
