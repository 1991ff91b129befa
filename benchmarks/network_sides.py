"""The paper's backbone and head as each side of a comparison runs them, and the jobs that they are given."""

import io
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.harness import Job
from cspca.networks import RefinedNetwork, build_backbone
from cspca.networks.allocator import reuse_freed_memory
from cspca.networks.precision import mixed_precision
from cspca.workflows.feature_cache import FeatureCache
from cspca.workflows.inferer import FieldInferer
from cspca.workflows.losses import BackboneLoss, RefinementLoss
from cspca.workflows.settings import seed_everything
from tests.networks import plain

Predict = Callable[[Tensor], Tensor]


class Plain(nn.Module):
    """The published layers as they are usually written. Every refinement step runs the backbone again."""

    def __init__(self, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        seed_everything(0)
        self.device, self.dtype = device, dtype
        self.network = RefinedNetwork(build_backbone()).to(device, memory_format=torch.contiguous_format)

    def forward(self, image: Tensor) -> Tensor:
        return plain.backbone(self.network.backbone, image)[0]

    def backbone(self, image: Tensor) -> Tensor:
        with mixed_precision(self.device, self.dtype):
            return self(image).float()

    def refined(self, image: Tensor) -> Tensor:
        with mixed_precision(self.device, self.dtype):
            features = plain.backbone(self.network.backbone, image)
            return torch.cat([plain.refine(self.network.head, *features), features[0]], dim=1).float()


class Ours:
    """The networks as the configs run them. Only the bundle runner may change the allocator's settings."""

    def __init__(self, device: torch.device, dtype: torch.dtype, cache_dir: Path, as_library: bool = False):
        if not as_library:
            reuse_freed_memory()
        seed_everything(0)
        self.device, self.precision = device, str(dtype).removeprefix("torch.")
        self.network = RefinedNetwork(build_backbone()).to(device)
        self.network.feature_cache = FeatureCache(cache_dir, "benchmark", budget_gb=4)

    def backbone(self, image: Tensor) -> Tensor:
        return FieldInferer(image.shape[2:], self.precision)(image, self.network.backbone)

    def refined(self, image: Tensor) -> Tensor:
        return FieldInferer(image.shape[2:], self.precision, with_bare=True)(image, self.network)


Side = Plain | Ours


def compiled(make_side: Callable[[], Side]) -> Side:
    """With `torch.compile`, in the mode that records CUDA graphs on a GPU."""
    side = make_side()
    side.backbone = torch.compile(side.backbone, mode="reduce-overhead", dynamic=False)
    return side


def random_image(shape: Sequence[int], device: torch.device) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(device)


def inference(side: Side, shape: Sequence[int]) -> Callable[[], Tensor]:
    return torch.no_grad()(partial(side.backbone, random_image(shape, side.device)))


def refinement_step(side: Side, shape: Sequence[int]) -> Callable[[], Tensor]:
    loss = RefinementLoss(2.0, 0.9, 0.001)
    return _step(side.refined, side.network.head, loss, random_image(shape, side.device))


def backbone_step(side: Side, shape: Sequence[int]) -> Callable[[], Tensor]:
    trained = side.network.backbone.requires_grad_()
    return _step(side.backbone, trained, BackboneLoss(2.0, 0.9), random_image(shape, side.device))


def _step(predict: Predict, trained: nn.Module, loss: nn.Module, image: Tensor) -> Callable[[], Tensor]:
    optimizer = torch.optim.AdamW(trained.parameters(), 5e-5, fused=True)
    label = (image[:, :1] > 2).long()

    def step() -> Tensor:
        optimizer.zero_grad()
        logits = predict(image)
        loss(logits, label).backward()
        optimizer.step()
        return logits.detach()

    return step


def set_up(job: Callable, make_side: Callable[[], Side], shape: Sequence[int]) -> Job:
    run = job(make_side(), shape)
    return lambda: run().cpu().numpy()  # Copying waits for a GPU.


def _plain_as_onnx(image: Tensor) -> bytes:
    torch.onnx.export(Plain(image.device), (image,), model := io.BytesIO(), dynamo=False)
    return model.getvalue()


def openvino(dtype: torch.dtype, shape: Sequence[int]) -> Job:
    from openvino import Core

    core, image = Core(), random_image(shape, torch.device("cpu"))
    hint = {"INFERENCE_PRECISION_HINT": "bf16" if dtype == torch.bfloat16 else "f32"}
    model = core.compile_model(core.read_model(_plain_as_onnx(image)), "CPU", hint)
    return lambda: model(image.numpy())[0]


def onnx_runtime(shape: Sequence[int]) -> Job:
    """It has no bfloat16 convolution for these processors."""
    from onnxruntime import InferenceSession, SessionOptions

    image, options = random_image(shape, torch.device("cpu")), SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()  # By default it ignores the process's affinity.
    session = InferenceSession(_plain_as_onnx(image), options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {session.get_inputs()[0].name: image.numpy()})[0]
