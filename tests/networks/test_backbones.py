import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from cspca.networks import BACKBONES, RefinedNetwork, build_backbone
from cspca.networks.mamba import Expand, Merge, Mixer
from cspca.networks.padding import over_field
from tests.networks import plain

# The published models' counts, less the auxiliary outputs that are never trained.
PARAMETERS = {
    "migf_nnunet": 9_454_975 - 388,
    "nnunet": 7_106_182 - 388,
    "unet": 31_803_756,
    "mamba": 9_813_222 - 580,
    "migf_mamba": 18_672_478 - 580,
    "compact": 1_777_478,
}
ON_THE_FULL_FIELD = {
    "nnunet": [(32, 32, 128, 128), (64, 16, 64, 64), (128, 8, 32, 32)],
    "compact": [(16, 32, 128, 128), (32, 16, 64, 64), (64, 8, 32, 32)],
    "unet": [(32, 16, 64, 64), (64, 16, 32, 32), (128, 16, 16, 16)],
    "mamba": [(48, 16, 32, 32), (96, 8, 16, 16), (192, 4, 8, 8)],
}


@pytest.fixture(scope="module", params=BACKBONES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def backbone(name):
    torch.manual_seed(0)
    return build_backbone(name)


def test_size_and_recipe(name, backbone):
    assert sum(each.numel() for each in backbone.parameters()) == PARAMETERS[name]
    assert backbone.trains_with_modality_dropout == name.startswith(("migf", "compact"))


def test_features_of_the_full_field(name):
    with torch.device("meta"), torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "is_autocast_enabled", lambda _: False)  # It does not know the meta device.
        patch.setattr("cspca.networks.mamba.selective_scan", lambda signal, *_: signal)
        backbone = build_backbone(name).eval()
        logits, *decoder = backbone.features(torch.empty(1, 3, 32, 128, 128))
    assert logits.shape == (1, 2, 32, 128, 128)
    assert [each.shape[1:] for each in decoder] == ON_THE_FULL_FIELD[name.removeprefix("migf_")]
    assert backbone.feature_channels == tuple(each.shape[1] for each in decoder)


def test_every_parameter_learns_on_the_demo_field(backbone):
    logits = backbone.train().requires_grad_()(torch.randn(1, 3, 8, 24, 24), with_coarse=True)
    logits = torch.cat([each.flatten() for each in logits])
    gradients = torch.autograd.grad((logits * torch.randn_like(logits)).sum(), list(backbone.parameters()))
    assert all(each.isfinite().all() for each in gradients)
    assert sum(bool(each.any()) for each in gradients) > 0.9 * len(gradients)


def test_untrained_head_reproduces_the_backbone_on_an_odd_field(backbone):
    refined, image = RefinedNetwork(backbone).train(), torch.randn(2, 3, 9, 21, 19)
    with torch.no_grad():
        logits = backbone(image)
        assert logits.shape == (2, 2, 9, 21, 19)
        assert torch.equal(refined(image), logits)
        torch.testing.assert_close(backbone(image[1:]), logits[1:], atol=5e-3, rtol=0)


@pytest.mark.parametrize("other", ["unet", "migf_mamba"])
@torch.no_grad()
def test_logits_are_float32_under_autocast(other):
    torch.manual_seed(0)
    backbone, image = build_backbone(other), torch.randn(1, 3, 8, 16, 16)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = backbone.eval()(image)
    assert mixed.dtype == torch.float32
    assert not torch.equal(mixed, mixed.bfloat16().float())
    assert 0 < (mixed - backbone(image)).abs().mean() < 0.1


@torch.no_grad()
def test_unet_gives_what_monai_gives():
    backbone, image = build_backbone("unet"), torch.randn(1, 3, 8, 32, 64)
    assert torch.equal(backbone(image), backbone.unet(image))


def test_mixer_equals_the_plain_version_and_is_causal():
    torch.manual_seed(0)
    mixer, grid = Mixer(6).eval(), torch.randn(2, 3, 4, 5, 6)
    torch.testing.assert_close(mixer(grid), plain.mixer(mixer, grid.flatten(1, 3)).view_as(grid))
    changed = grid.clone()
    changed[0, 1, 2, 3, 0] += 1
    moved = (mixer(changed) != mixer(grid)).any(-1).flatten(1)
    assert moved[0].nonzero().min() == 1 * 20 + 2 * 5 + 3
    assert not moved[1].any()


def test_merging_and_expanding_keep_tokens_in_place():
    merge, expand = Merge(2, normed=False), Expand(2, normed=False)
    expand.join = torch.nn.Identity()
    for layer in (merge.project[0], expand.project):
        torch.nn.init.zeros_(layer.bias)
    grid, expected = torch.zeros(1, 2, 3, 6, 7), torch.zeros(3, 6, 7, dtype=torch.bool)
    grid[0, 0, 2, 1, 5] = 1
    expected[2:, 0:2, 4:6] = True
    assert torch.equal(expand(merge(grid), torch.zeros_like(grid))[0, 0] != 0, expected)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.tuples(*[st.integers(32, 70)] * 3), st.tuples(*[st.sampled_from([1, 2, 4, 8])] * 3))
def test_a_padded_feature_stretched_over_the_field_is_in_its_place(field, stride):
    def centres(shape, steps):
        axes = [(torch.arange(size) + 0.5) * step for size, step in zip(shape, steps, strict=True)]
        return torch.stack(torch.meshgrid(*axes, indexing="ij"))[None]

    feature = over_field(centres([80 // step for step in stride], stride), stride, field)
    inner = (..., *[slice(12, -12)] * 3)
    stretched = F.interpolate(feature, field, mode="trilinear")
    torch.testing.assert_close(stretched[inner], centres(field, (1, 1, 1))[inner], atol=1e-3, rtol=0)
