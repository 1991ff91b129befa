import copy

import pytest
import torch

from analysis.errors import InputError
from cspca.networks import RefinedNetwork, build_backbone
from cspca.workflows.inferer import FieldInferer
from tests.networks import plain


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.fixture
def network():
    torch.manual_seed(0)
    return RefinedNetwork(build_backbone("migf_nnunet"))


def test_parameter_counts(network):
    assert count(network.backbone) == 9_454_587
    assert count(network.head) == 89_216
    assert sum(each.numel() for each in network.parameters() if each.requires_grad) == 89_216


def test_unknown_backbone_lists_the_choices():
    with pytest.raises(InputError, match="migf_nnunet"):
        build_backbone("resnet")


@pytest.mark.parametrize("shape", [(2, 3, 8, 24, 16), (1, 3, 10, 21, 19), (1, 3, 12, 24, 24)])
def test_backbone_equals_the_plain_version_in_value_and_gradient(shape):
    torch.manual_seed(1)
    fast, image = build_backbone(), torch.randn(shape)
    slow = copy.deepcopy(fast).double()
    ours, theirs = fast.features(image), plain.backbone(slow, image.double())
    for one, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(one.double(), other, atol=2e-3, rtol=0)
    target = torch.randn(ours.logits.shape)
    (ours.logits * target).sum().backward()
    (theirs[0] * target).sum().backward()
    gradients = [
        torch.cat([each.grad.flatten().double() for each in net.parameters()]) for net in (fast, slow)
    ]
    assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[1].norm()


def test_head_equals_the_plain_version(network):
    for parameter in network.head.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    image = torch.randn(2, 3, 8, 16, 24)
    assert (network(image) - network.backbone(image)).abs().mean() > 0.05
    torch.testing.assert_close(network(image), plain.refined(network, image), atol=1e-3, rtol=0)


def test_untrained_head_reproduces_the_backbone_exactly(network):
    image = torch.randn(1, 3, 8, 16, 16)
    assert torch.equal(network(image), network.backbone(image))


def test_backbone_stays_in_eval_mode(network):
    network.train()
    assert network.head.training
    assert not network.backbone.training


def test_absent_sequence_gives_zero_features_in_its_branch(network):
    assert not network.backbone.encoder[0].branches[1](torch.zeros(1, 1, 8, 16, 16)).any()


def test_features_stay_channels_last(network):
    for feature in network.backbone.features(torch.randn(1, 3, 16, 16, 16))[1:]:
        assert feature.is_contiguous(memory_format=torch.channels_last_3d)


def test_partial_weights_never_load(network):
    head_only = {name: each for name, each in network.state_dict().items() if name.startswith("head.")}
    with pytest.raises(RuntimeError, match="Missing key"):
        network.load_state_dict(head_only, strict=False)


def test_mixed_precision_keeps_float32_logits_and_trains(network):
    image = torch.randn(1, 3, 8, 16, 16)
    mixed = FieldInferer((8, 16, 16), "bfloat16")(image, network)
    exact = FieldInferer((8, 16, 16), "float32")(image, network)
    assert mixed.dtype == torch.float32
    assert not torch.equal(mixed, mixed.bfloat16().float())
    assert 0 < (mixed.softmax(1) - exact.softmax(1)).abs().max() < 0.02
    mixed.square().mean().backward()
    assert network.head.output.weight.grad.abs().sum() > 0
