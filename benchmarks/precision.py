"""How far bfloat16 moves the output of trained weights from that of float32, on any CPU.

Run from the checkout with `python -m benchmarks.precision BUNDLE [--weights_file F] [--dataset_dir D]`.
"""

import argparse
import tempfile
from contextlib import nullcontext
from pathlib import Path

import monai.bundle
import numpy as np
import pandas as pd
import torch
from scipy import special
from torch.utils._python_dispatch import TorchDispatchMode

from analysis.run import Run
from benchmarks.harness import print_table
from cspca.networks.precision import fastest_type
from cspca.workflows.inferer import best_device

MARGIN = 0.08
PRODUCTS = (torch.ops.aten.convolution.default, torch.ops.aten.addmm.default, torch.ops.aten.mm.default)


class EmulatedProducts(TorchDispatchMode):
    """What bfloat16 instructions do: sum in float32, then round. PyTorch's own fallback takes minutes."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in PRODUCTS and args[0].dtype == torch.bfloat16:
            args = [each.float() if torch.is_tensor(each) else each for each in args]
            return function(*args, **kwargs or {}).bfloat16()
        return function(*args, **kwargs or {})


def changes(bundle: Path, work: Path, **overrides: object) -> pd.DataFrame:
    """For each study, the largest change of a voxel's probability, and that of its score and its flag."""
    runs = []
    for precision in ("float32", "bfloat16"):
        emulated = precision == "bfloat16" and fastest_type(best_device()) != torch.bfloat16
        with EmulatedProducts() if emulated else nullcontext():
            settings = {"precision": precision, "output_dir": work / precision, "cache_dir": work / "cache"}
            monai.bundle.run(config_file=str(bundle / "configs" / "inference.json"), **settings | overrides)
        runs.append(Run.load(work / precision))
    exact, fast = (run.scored for run in runs)
    voxel = [np.ptp([run.probability(case_id) for run in runs], axis=0).max() for case_id in exact.index]
    return pd.DataFrame(
        {
            "voxel": voxel,
            "score": abs(special.expit(exact["score"]) - special.expit(fast["score"])),
            "flag_changed": exact["flagged"] != fast["flagged"],
            "near_threshold": abs(special.expit(exact["score"]) - runs[0].threshold) <= MARGIN,
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--weights_file", default=argparse.SUPPRESS)
    parser.add_argument("--dataset_dir", default=argparse.SUPPRESS)
    parser.add_argument("--cache_dir", default=argparse.SUPPRESS)
    with tempfile.TemporaryDirectory() as work:
        table = changes(work=Path(work), **vars(parser.parse_args()))
    changed = table[table["flag_changed"]]
    row = {
        "Studies": len(table),
        "Largest change in a voxel": f"{table['voxel'].max():.4f}",
        "In a score": f"{table['score'].max():.4f}",
        "Flags changed": len(changed),
        f"Of them, over {MARGIN} from the threshold": (~changed["near_threshold"]).sum(),
    }
    print_table("bfloat16 against float32", list(row), [list(row.values())])


if __name__ == "__main__":
    main()
