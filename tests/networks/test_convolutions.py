"""The two short cuts, against PyTorch's own layers in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from cspca.networks.enlarged import convolve_enlarged
from cspca.networks.winograd import convolve_in_tiles

quick = settings(max_examples=40, deadline=None, derandomize=True)


def assert_same_with_gradients(fast, plain, shape, out_channels):
    torch.manual_seed(0)
    inputs = (torch.randn(shape) + 1).requires_grad_()
    weight = torch.randn(out_channels, shape[1], 3, 3, 3, requires_grad=True)
    ours, theirs = fast(inputs, weight), plain(inputs.double(), weight.double())
    upstream = torch.randn(ours.shape)
    results = [
        (each, *torch.autograd.grad((each * upstream).sum(), (inputs, weight))) for each in (ours, theirs)
    ]
    for one, other in zip(*results, strict=True):
        torch.testing.assert_close(one.double(), other.double(), atol=1e-4 * other.abs().max().item(), rtol=0)


def plain_convolution(inputs, weight):
    return F.conv3d(inputs, weight, padding=1)


@quick
@given(
    shape=st.tuples(*(st.integers(1, most) for most in (3, 5, 35, 6, 6))),
    out_channels=st.integers(1, 4),
)
def test_tiles_equal_a_convolution_for_any_number_of_slices(shape, out_channels):
    assert_same_with_gradients(convolve_in_tiles, plain_convolution, shape, out_channels)


def test_tiles_planned_in_inference_can_be_trained_with():
    with torch.inference_mode():
        convolve_in_tiles(torch.ones(1, 2, 41, 3, 3), torch.ones(2, 2, 3, 3, 3))
    assert_same_with_gradients(convolve_in_tiles, plain_convolution, (1, 2, 41, 3, 3), 2)


def test_tiles_ignore_what_their_output_memory_held():
    for _ in range(5):
        torch.full((1, 4, 16, 8, 8), torch.nan)
        assert not convolve_in_tiles(torch.zeros(1, 4, 16, 8, 8), torch.ones(4, 4, 3, 3, 3)).any()


@pytest.mark.parametrize(
    ("cells", "size"),
    [((2, 3, 4), (8, 12, 16)), ((1, 1, 2), (5, 7, 9)), ((4, 2, 2), (4, 9, 11)), ((2, 3, 4), (4, 6, 8))],
)
def test_coarse_convolution_equals_enlarging_first(cells, size):
    assert_same_with_gradients(
        lambda coarse, weight: convolve_enlarged(coarse, weight, size),
        lambda coarse, weight: plain_convolution(F.interpolate(coarse, size, mode="trilinear"), weight),
        (2, 5, *cells),
        out_channels=3,
    )
