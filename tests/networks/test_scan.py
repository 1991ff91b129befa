import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cspca.networks import scan
from cspca.networks.scan import selective_scan
from tests.networks import plain


def problem(batch, tokens, width, states, step_size=1.0):
    torch.manual_seed(tokens)
    signal, step = torch.randn(batch, tokens, width), torch.rand(batch, tokens, width) * step_size
    write, read = torch.randn(2, batch, tokens, states)
    return signal, step, -torch.randn(states, width).exp(), write, read


def value_and_gradients(function, inputs, dtype):
    inputs = [each.to(dtype, copy=True).requires_grad_() for each in inputs]
    output = function(*inputs)
    weights = torch.arange(output.numel(), dtype=dtype).sin().view(output.shape)
    return output, *torch.autograd.grad(output, inputs, weights)


def test_hand_worked_case():
    signal, one = torch.tensor([4.0, 0, 1]).view(1, 3, 1), torch.ones(1, 3, 1)
    halving = torch.tensor([[0.5]]).log()
    assert selective_scan(signal, one, halving, one, 3 * one).flatten().tolist() == pytest.approx([12, 6, 6])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 3), st.integers(1, 140), st.integers(1, 5), st.sampled_from([0.01, 1, 30]))
def test_equals_the_recurrence_in_value_and_gradient_across_chunks(batch, tokens, width, step_size):
    inputs = problem(batch, tokens, width, 3, step_size)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scan, "CPU_CHUNK_STATES", 111)
        ours = value_and_gradients(selective_scan, inputs, torch.float64)
    torch.testing.assert_close(ours, value_and_gradients(plain.recurrence, inputs, torch.float64))


@pytest.mark.parametrize("step_size", [1e-4, 1e4])
def test_float32_stays_accurate_under_autocast_when_it_forgets_nothing_or_everything(step_size):
    inputs = problem(1, 700, 64, 16, step_size)
    with torch.autocast("cpu", torch.bfloat16):
        ours = value_and_gradients(selective_scan, inputs, torch.float32)
    for one, truth in zip(ours, value_and_gradients(plain.recurrence, inputs, torch.float64), strict=True):
        assert one.dtype == torch.float32
        assert (one - truth).norm() < 1e-4 * truth.norm()


def test_training_keeps_a_fraction_of_the_states_of_a_whole_field():
    inputs = [each.requires_grad_() for each in problem(1, 16384, 96, 16)]
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        selective_scan(*inputs)
    assert 0 < sum(kept.values()) < 16384 * 96 * 16 * 4 / 4
