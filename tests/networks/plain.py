"""The published layers in ordinary PyTorch, reading a fast network's parameters. Slow, and easy to check."""

import torch
from torch.nn import functional as F


def block(layer, x):
    for conv in (layer.first, layer.second):
        x = F.leaky_relu(F.instance_norm(F.conv3d(x, conv.weight.contiguous(), padding=1)), 0.01)
    return x


def conv(layer, x, stride=1):
    return F.conv3d(x, layer.weight.contiguous(), layer.bias, stride=stride)


def gated(level, x):
    views = [x[:, i : i + 1] if level.isolated else x for i in range(3)]
    branches = [block(layer, view) for layer, view in zip(level.branches, views, strict=True)]
    scores = [scorer(each.mean((2, 3, 4))) for scorer, each in zip(level.scorers, branches, strict=True)]
    shares = torch.cat(scores, dim=1).softmax(1)
    fused = (torch.stack(branches, dim=1) * shares[:, :, None, None, None, None]).sum(1)
    return conv(level.mix, fused * conv(level.gate, F.silu(conv(level.gate_hidden, fused))).sigmoid())


def backbone(net, x):
    skips, decoded = [], []
    for level, down in zip(net.encoder, net.down, strict=True):
        skips.append(gated(level, x))
        x = conv(down, skips[-1], stride=2)
    x = block(net.bottom, x)
    for stage, skip in zip(net.decoder[::-1], skips[::-1], strict=True):
        x = F.conv_transpose3d(x, stage.up.weight.contiguous(), stage.up.bias, stride=2)
        if x.shape != skip.shape:
            x = F.interpolate(x, skip.shape[2:], mode="trilinear")
        x = block(stage.block, torch.cat([x, skip], dim=1))
        decoded.insert(0, x)
    return conv(net.output, x), *decoded


def refined(net, x):
    with torch.no_grad():
        features = backbone(net.backbone, x)
    return refine(net.head, *features)


def refine(head, logits, dec1, dec2, dec3):
    projected = (conv(head.project_dec2, dec2), conv(head.project_dec3, dec3))
    joined = torch.cat(
        [dec1, *(F.interpolate(each, dec1.shape[2:], mode="trilinear") for each in projected)], 1
    )
    hidden = F.conv3d(joined, head.fuse.weight.contiguous(), padding=1)
    return logits + conv(
        head.output, F.instance_norm(hidden, weight=head.norm.weight, bias=head.norm.bias).relu()
    )


def recurrence(signal, step, rate, write, read):
    state, outputs = 0, []
    for u, dt, b, c in zip(*(each.unbind(1) for each in (signal, step, write, read)), strict=True):
        state = (dt[:, None] * rate).exp() * state + (dt * u)[:, None] * b[:, :, None]
        outputs.append((state * c[:, :, None]).sum(1))
    return torch.stack(outputs, dim=1)


def mixer(layer, tokens):
    normed = layer.norm(tokens)
    u = F.silu(layer.context(F.pad(layer.signal(normed).mT, (3, 0))).mT)
    b, c = layer.write_and_read(u).split(16, dim=-1)
    y = recurrence(u, F.softplus(layer.step(u)), -layer.log_rate.exp(), b, c) + layer.pass_through * u
    return tokens + layer.output(y * F.silu(layer.gate(normed)))
