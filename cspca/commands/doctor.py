"""`cspca doctor`: can this machine train, on which device, and how long will it take."""

import json
import math
import time
from argparse import ArgumentParser, Namespace
from typing import Any

import pandas as pd
import psutil
import torch

from cspca.networks import build_backbone
from cspca.networks.allocator import reuse_freed_memory
from cspca.networks.devices import check_device, unused_gpu
from cspca.runner.bundles import BUNDLES
from cspca.workflows.inferer import FieldInferer, best_device
from cspca.workflows.losses import BackboneLoss
from cspca.workflows.settings import seed_everything, whole_number

_TRAINED_SHARE, _CANCER_SHARE = 0.8 * 0.85, 0.3
_CPU_SAMPLE = (1, 16, 64, 64)
"""A whole step can take a CPU half a minute, so it takes a small one. Work grows with the voxels."""
_COPIES_OF_PARAMETERS = 4
"""Themselves, their gradients, and AdamW's two moments."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--studies", type=int, default=1500, help="the cohort's size (default: %(default)s)")
    parser.add_argument("--device", help="default: CUDA if it is present")


def run(arguments: Namespace) -> int:
    studies = whole_number("studies", arguments.studies, at_least=1)
    check_device(named := arguments.device or best_device())
    device = torch.device(named)
    name = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"
    )
    print(f"PyTorch {torch.__version__} works on {device} ({name}), with {_memory(device) / 1e9:.0f} GB.")
    if problem := unused_gpu():
        print(problem)
    reuse_freed_memory()
    seed_everything(0)
    recipes = json.loads((BUNDLES / "backbone_a2/configs/train.json").read_bytes())["recipes"]
    rows = {name: _estimate(recipe, studies, device) for name, recipe in recipes.items()}
    print(
        f"\nA backbone on {studies:,} studies, estimated from a timed step. Loading and tuning come on top."
    )
    print(pd.DataFrame(rows).T.rename_axis(columns="Recipe").to_string())
    return 1 if problem else 0


def _estimate(recipe: dict[str, Any], studies: int, device: torch.device) -> dict[str, str]:
    whole = (recipe["batch_size"], *recipe["field"])
    shape = whole if device.type != "cpu" else min(whole, _CPU_SAMPLE, key=math.prod)
    try:
        seconds, activations, parameters = _step(recipe["backbone"], shape, device)
    except torch.OutOfMemoryError:
        return {"Step": "", "Training": "", "Memory": "too much; lower --batch_size"}
    scale = math.prod(whole) / math.prod(shape)
    samples = studies * _TRAINED_SHARE * (1 + _CANCER_SHARE * (recipe["cancer_repeats"] - 1))
    hours = seconds * scale * recipe["epochs"] * samples / recipe["batch_size"] / 3600
    needed = activations * scale + parameters * _COPIES_OF_PARAMETERS
    memory = f"{needed / 1e9:.1f} GB" + (", more than there is" if needed > _memory(device) else "")
    return {"Step": f"{seconds * scale:.2f} s", "Training": f"{hours:,.1f} h", "Memory": memory}


def _step(backbone: str, shape: tuple[int, ...], device: torch.device) -> tuple[float, int, int]:
    """The seconds of the quickest of three steps, and the bytes of its activations and parameters."""
    network, loss = build_backbone(backbone).to(device), BackboneLoss(0, 0.5)
    optimizer, inferer = (
        torch.optim.AdamW(network.parameters(), fused=True),
        FieldInferer(shape[1:], with_coarse=True),
    )
    image = torch.randn(shape[0], 3, *shape[1:], device=device)
    kept: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        kept.clear()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            value = loss(inferer(image, network), image[:, :1] > 2)
        value.backward()
        optimizer.step()
        value.item()  # Waits for a GPU.
        seconds.append(time.perf_counter() - start)
    return min(seconds), sum(kept.values()), sum(parameter.nbytes for parameter in network.parameters())


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total
