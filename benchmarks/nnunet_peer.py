"""The real nnU-Net v2, for `benchmarks.recipes`. It runs in nnU-Net's own environment, without cspca.

python benchmarks/nnunet_peer.py FOLDER SECONDS
"""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_map

DATASET, NUMBER, CONFIGURATION = "Dataset001_Phantoms", 1, "3d_fullres"


def in_bfloat16(network: torch.nn.Module) -> None:
    """nnU-Net mixes precisions on a GPU only. Here it gets what ours get, where the CPU has it."""
    if any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16")):
        forward = torch.autocast("cpu", torch.bfloat16)(network.forward)
        network.forward = lambda image: tree_map(torch.Tensor.float, forward(image))


def train(folder: Path, seconds: float) -> None:
    """Its own plans, augmentation and optimiser, with the learning rate decaying over `seconds`."""
    from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
    from nnunetv2.run.run_training import get_trainer_from_args

    planning.extract_fingerprints([NUMBER], num_processes=1)
    planning.plan_experiments([NUMBER])
    planning.preprocess([NUMBER], configurations=[CONFIGURATION], num_processes=[1])
    shutil.copy(folder / "splits_final.json", folder / "preprocessed" / DATASET)
    os.environ.update(nnUNet_n_proc_DA="0")  # It augments in its own process, as ours do on a CPU.
    trainer = get_trainer_from_args(DATASET, CONFIGURATION, 0, device=torch.device("cpu"))
    # It plans 12 for such small patches, which would leave a short schedule with very few updates.
    trainer.configuration_manager.configuration["batch_size"] = 2
    trainer.on_train_start()
    in_bfloat16(trainer.network)
    trainer.network.train()
    start, steps = time.monotonic(), 0
    while (spent := time.monotonic() - start) < seconds:
        trainer.lr_scheduler.step(trainer.num_epochs * spent / seconds)
        trainer.train_step(next(trainer.dataloader_train))
        steps += 1
    trainer.save_checkpoint(str(Path(trainer.output_folder, "checkpoint_final.pth")))
    (folder / "training.json").write_text(json.dumps({"seconds": spent, "steps": steps}))


def predict(folder: Path) -> None:
    """With its sliding windows and all its mirrorings."""
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(
        perform_everything_on_device=False, device=torch.device("cpu"), allow_tqdm=False
    )
    (model,) = (folder / "results" / DATASET).iterdir()
    predictor.initialize_from_trained_model_folder(str(model), use_folds=[0])
    in_bfloat16(predictor.network)
    for path in sorted((folder / "inputs").glob("*.npz")):
        if not (output := path.with_suffix(".npy")).exists():
            study = np.load(path)
            properties = {"spacing": study["spacing"].tolist()}
            _, softmax = predictor.predict_single_npy_array(study["image"], properties, None, None, True)
            np.save(output, softmax[1])


if __name__ == "__main__":
    work = Path(sys.argv[1])
    os.environ |= {f"nnUNet_{name}": str(work / name) for name in ("raw", "preprocessed", "results")}
    os.environ.update(nnUNet_compile="false")
    if not (work / "training.json").exists():
        train(work, float(sys.argv[2]))
    predict(work)
