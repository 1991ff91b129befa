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

DATASET, NUMBER, CONFIGURATION = "Dataset001_Phantoms", 1, "3d_fullres"


def train(folder: Path, seconds: float) -> Path:
    """Its own plans, augmentation and optimiser, with the learning rate decaying over `seconds`."""
    from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
    from nnunetv2.run.run_training import get_trainer_from_args

    planning.extract_fingerprints([NUMBER], num_processes=1)
    planning.plan_experiments([NUMBER])
    planning.preprocess([NUMBER], configurations=[CONFIGURATION], num_processes=[1])
    shutil.copy(folder / "splits_final.json", folder / "preprocessed" / DATASET)
    trainer = get_trainer_from_args(DATASET, CONFIGURATION, 0, device=torch.device("cpu"))
    trainer.on_train_start()
    trainer.network.train()
    start, steps = time.monotonic(), 0
    while (spent := time.monotonic() - start) < seconds:
        trainer.lr_scheduler.step(trainer.num_epochs * spent / seconds)
        trainer.train_step(next(trainer.dataloader_train))
        steps += 1
    trainer.save_checkpoint(str(Path(trainer.output_folder, "checkpoint_final.pth")))
    (folder / "training.json").write_text(json.dumps({"seconds": spent, "steps": steps}))
    return Path(trainer.output_folder_base)


def predict(folder: Path) -> None:
    """With its sliding windows and all its mirrorings."""
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(
        perform_everything_on_device=False, device=torch.device("cpu"), allow_tqdm=False
    )
    (model,) = (folder / "results" / DATASET).iterdir()
    predictor.initialize_from_trained_model_folder(str(model), use_folds=[0])
    for path in sorted((folder / "inputs").glob("*.npz")):
        if not (output := path.with_suffix(".npy")).exists():
            study = np.load(path)
            properties = {"spacing": study["spacing"].tolist()}
            _, softmax = predictor.predict_single_npy_array(study["image"], properties, None, None, True)
            np.save(output, softmax[1])


if __name__ == "__main__":
    work = Path(sys.argv[1])
    os.environ |= {f"nnUNet_{name}": str(work / name) for name in ("raw", "preprocessed", "results")}
    os.environ |= {"nnUNet_n_proc_DA": "0", "nnUNet_compile": "false"}  # No core beyond those it was given.
    if not (work / "training.json").exists():
        train(work, float(sys.argv[2]))
    predict(work)
