"""Mamba's selective scan as a parallel prefix scan, in portable PyTorch.

Tokens go in chunks whose states fit a CPU's cache. Only the state between chunks is kept for the backward
pass, which computes the others again. Inside this file, tensors are (tokens, batch, ...).
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from cspca.networks.layers import is_exporting, without_autocast

CPU_CHUNK_STATES = 2**19
GPU_CHUNK_STATES = 2**24
# Far below float32's precision. Without a floor, products of decays turn denormal, which stalls a CPU.
MIN_DECAY = 1e-15


def selective_scan(signal: Tensor, step: Tensor, rate: Tensor, write: Tensor, read: Tensor) -> Tensor:
    """From a zero state: `state = exp(step * rate) * state + step * signal * write`, giving `read . state`.

    `signal` and `step` (not negative) are (batch, tokens, width), `write` and `read` (batch, tokens, states)
    and `rate` (negative) is (states, width). It computes in `rate`'s precision under any autocast.
    """
    with without_autocast(signal):
        signal, step, write, read = (
            tensor.to(rate.dtype).transpose(0, 1).contiguous() for tensor in (signal, step, write, read)
        )
        scan = _exportable_scan if is_exporting() else _Scan.apply
        return scan(signal * step, step, rate, write, read).transpose(0, 1)


def _exportable_scan(drive: Tensor, step: Tensor, rate: Tensor, write: Tensor, read: Tensor) -> Tensor:
    """In one chunk, with no slices and nothing in place: those make a graph that takes minutes to export."""
    tokens = len(drive)
    to_power_of_two = (0, 0, 0, 0, 0, 2 ** (tokens - 1).bit_length() - tokens)
    drive, step, write, read = (F.pad(tensor, to_power_of_two) for tensor in (drive, step, write, read))
    decay, values = _decay(step, rate), _outer(write, drive)
    before = _states_before(decay.flatten(1), values.flatten(1)).view_as(values)
    return _over_states(values + decay * before, read)[:tokens]


def _states_before(decay: Tensor, values: Tensor) -> Tensor:
    """Blelloch's scan: the state that each row starts from."""
    rows, size = map(int, values.shape)
    if rows == 1:
        return torch.zeros_like(values)
    (early_decay, late_decay), (early, late) = (
        tensor.view(-1, 2 * size).chunk(2, 1) for tensor in (decay, values)
    )
    before = _states_before((early_decay * late_decay).clamp_min(MIN_DECAY), late + late_decay * early)
    return torch.cat([before, early + early_decay * before], dim=1).view(rows, size)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, drive: Tensor, step: Tensor, rate: Tensor, write: Tensor, read: Tensor) -> Tensor:
        output = torch.empty_like(drive)
        starts = [drive.new_zeros(drive.shape[1], *rate.shape)]
        for chunk in _chunks(drive, rate):
            _, states = _states(drive[chunk], step[chunk], rate, write[chunk], starts[-1])
            output[chunk] = _over_states(states, read[chunk])
            starts.append(states[-1].clone())
        ctx.save_for_backward(drive, step, rate, write, read, *starts[:-1])
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, ...]:
        drive, step, rate, write, read, *starts = ctx.saved_tensors
        d_drive, d_step, d_rate, d_write, d_read = map(torch.zeros_like, (drive, step, rate, write, read))
        d_output, d_start = d_output.contiguous(), torch.zeros_like(starts[0])
        with without_autocast(drive):
            for chunk, start in reversed(list(zip(_chunks(drive, rate), starts, strict=True))):
                decay, states = _states(drive[chunk], step[chunk], rate, write[chunk], start)
                d_read[chunk] = _over_width(states, d_output[chunk])
                d_states = _outer(read[chunk], d_output[chunk])
                d_states[-1] += d_start
                _accumulate_backwards(decay, d_states)
                d_drive[chunk] = _over_states(d_states, write[chunk])
                d_write[chunk] = _over_width(d_states, drive[chunk])
                d_exponent = d_states.mul_(decay)
                d_start = d_exponent[0].clone()
                d_exponent[0] *= start
                d_exponent[1:] *= states[:-1]
                d_step[chunk] = torch.mul(d_exponent, rate, out=states).sum(2)
                d_rate += d_exponent.mul_(step[chunk].unsqueeze(2)).sum((0, 1))
        return d_drive, d_step, d_rate, d_write, d_read


def _chunks(drive: Tensor, rate: Tensor) -> list[slice]:
    budget = CPU_CHUNK_STATES if drive.is_cpu else GPU_CHUNK_STATES
    tokens = max(32, budget // (drive.shape[1] * rate.numel()))
    return [slice(first, first + tokens) for first in range(0, len(drive), tokens)]


def _states(drive: Tensor, step: Tensor, rate: Tensor, write: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
    """The decay and the state at each token of a chunk, both (tokens, batch, states, width)."""
    decay = _decay(step, rate)
    states = _outer(write, drive)
    states[0].addcmul_(decay[0], start)
    _accumulate(decay, states)
    return decay, states


def _accumulate(decay: Tensor, values: Tensor) -> None:
    """`values[t] += decay[t] * values[t - 1]` for rising t: solve for pairs of tokens, then fill in."""
    if len(values) > 1:
        values[1::2].addcmul_(decay[1::2], values[:-1:2])
        _accumulate(_paired(decay), values[1::2])
        values[2::2].addcmul_(decay[2::2], values[1:-1:2])


def _accumulate_backwards(decay: Tensor, values: Tensor) -> None:
    """The transpose of `_accumulate`: `values[t - 1] += decay[t] * values[t]` for falling t."""
    if len(values) > 1:
        values[1:-1:2].addcmul_(decay[2::2], values[2::2])
        _accumulate_backwards(_paired(decay), values[1::2])
        values[:-1:2].addcmul_(decay[1::2], values[1::2])


def _decay(step: Tensor, rate: Tensor) -> Tensor:
    return (step.unsqueeze(2) * rate).clamp_min_(math.log(MIN_DECAY)).exp_()


def _paired(decay: Tensor) -> Tensor:
    return (decay[1::2] * decay[:-1:2]).clamp_min_(MIN_DECAY)


def _outer(by_state: Tensor, by_width: Tensor) -> Tensor:
    return by_state.unsqueeze(3) * by_width.unsqueeze(2)


def _over_states(states: Tensor, weights: Tensor) -> Tensor:
    return (weights.unsqueeze(2) @ states).squeeze(2)


def _over_width(states: Tensor, weights: Tensor) -> Tensor:
    return (weights.unsqueeze(2) @ states.mT).squeeze(2)
