"""Finding out, before a long job, whether PyTorch can really use this machine's GPU."""

import os
import shutil
import subprocess
from typing import NamedTuple

import torch

from analysis.errors import InputError

# From PyTorch's support matrix, and NVIDIA's for minor versions.
_LEAST_DRIVER = {12: 525, 13: 580}
_TURING, _BLACKWELL = 7.5, 10.0


class Card(NamedTuple):
    """An NVIDIA GPU as its driver sees it."""

    name: str
    driver: int
    capability: float


def check_device(device: str | torch.device) -> None:
    """Run a real convolution on `device`. Allocating alone also works on a card that has no kernels."""
    try:
        ones = torch.ones(1, 1, 3, 3, 3, device=device)
        torch.conv3d(ones, ones).item()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        cards = nvidia_cards() if str(device).startswith("cuda") else []
        remedy = f" {what_to_install(cards[0])} Or add --device cpu." if cards else ""
        raise InputError(
            f"--device {device} cannot be used here: {str(error).splitlines()[0]}{remedy}"
        ) from error


def unused_gpu() -> str | None:
    """Why a GPU that is there and not hidden cannot be used, and the remedy."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if not (cards := nvidia_cards()):
        return None
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "for the CPU alone"
    problem = f"PyTorch {torch.__version__}, built {build}, cannot use the {cards[0].name}."
    return f"{problem} {what_to_install(cards[0])}"


def what_to_install(card: Card) -> str:
    """The PyTorch build that has kernels for `card`, and the driver that this needs."""
    needs_12 = card.capability < _TURING or (card.capability < _BLACKWELL and card.driver < _LEAST_DRIVER[13])
    build = "PyTorch 2.14 or older in its CUDA 12.6 build (cu126)" if needs_12 else "PyTorch's CUDA 13 build"
    least = _LEAST_DRIVER[12 if needs_12 else 13]
    driver = (
        f", and NVIDIA's driver {least} or newer in place of {card.driver}" if card.driver < least else ""
    )
    return f"Install {build}{driver}."


def nvidia_cards() -> list[Card]:
    """Empty where there is no driver, or one too old to say."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        lines = subprocess.run(
            query, capture_output=True, text=True, check=True, timeout=30
        ).stdout.splitlines()
        rows = (line.rsplit(", ", 2) for line in lines)
        return [Card(name, int(driver.split(".")[0]), float(capability)) for name, driver, capability in rows]
    except (subprocess.SubprocessError, ValueError):
        return []
