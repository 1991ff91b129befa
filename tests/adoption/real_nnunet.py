"""The real nnU-Net v2, in its own environment: `python real_nnunet.py FOLDER`.

It plans and briefly trains two folds of a tiny model on FOLDER/nnUNet_raw, builds other kinds of model with
seeded weights, and has each predict the scans in FOLDER/inputs.
"""

import copy
import json
import os
import sys
import warnings
from pathlib import Path

import numpy as np
import torch

DATASET, CPU = "Dataset001_Phantoms", torch.device("cpu")
SHAPE = {
    "n_stages": 3,
    "features_per_stage": [4, 8, 16],
    "kernel_sizes": [[1, 3, 3], [3, 3, 3], [3, 3, 3]],
    "strides": [[1, 1, 1], [1, 2, 2], [2, 2, 2]],
    "n_conv_per_stage_decoder": [1, 1],
}


def train(work):
    from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
    from nnunetv2.run.run_training import get_trainer_from_args

    planning.extract_fingerprints([1], num_processes=1)
    planning.plan_experiments([1])
    file = work / "nnUNet_preprocessed" / DATASET / "nnUNetPlans.json"
    plans = json.loads(file.read_text())
    architecture = copy.deepcopy(plans["configurations"]["3d_fullres"]["architecture"])
    architecture["arch_kwargs"] |= SHAPE | {"n_conv_per_stage": [1, 1, 1]}
    plans["configurations"]["tiny"] = {
        "inherits_from": "3d_fullres",
        "data_identifier": "tiny",
        "spacing": [4.5, 3.3, 3.3],
        "patch_size": [16, 32, 32],
        "batch_size": 2,
        "architecture": architecture,
    }
    file.write_text(json.dumps(plans))
    planning.preprocess([1], configurations=["tiny"], num_processes=[1])
    os.environ.update(nnUNet_n_proc_DA="0")
    for fold in (0, 1):
        torch.manual_seed(fold)
        trainer = get_trainer_from_args(DATASET, "tiny", fold, "nnUNetTrainer_1epoch", device=CPU)
        trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = 20, 1
        trainer.run_training()
    return Path(trainer.output_folder).parent


def residual(plans, dataset, tiny):
    """Also transposed, with regions, masks for normalisation, and only a best checkpoint of all cases."""
    tiny["architecture"]["network_class_name"] = (
        "dynamic_network_architectures.architectures.unet.ResidualEncoderUNet"
    )
    arguments = tiny["architecture"]["arch_kwargs"]
    arguments["n_blocks_per_stage"] = arguments.pop("n_conv_per_stage")
    plans |= {"transpose_forward": [2, 0, 1], "transpose_backward": [1, 2, 0]}
    plans["original_median_spacing_after_transp"] = [0.5, 3.0, 0.5]
    tiny |= {"spacing": [2.6, 4.0, 3.1], "patch_size": [24, 12, 20], "use_mask_for_norm": [True, False, True]}
    dataset |= {"labels": {"background": 0, "prostate": [1, 2], "tumour": 2}, "regions_class_order": [1, 2]}
    return "fold_all/checkpoint_best.pth", (0, 2)


def older(plans, dataset, tiny):
    """Also with graded labels, other normalisations, a window deeper than the scan, and no mirroring."""
    del tiny["architecture"], plans["configurations"]["3d_fullres"]["architecture"]
    tiny |= {
        "UNet_class_name": "PlainConvUNet",
        "UNet_base_num_features": 5,
        "unet_max_num_features": 12,
        "n_conv_per_stage_encoder": [2, 1, 1],
        "n_conv_per_stage_decoder": [1, 2],
        "num_pool_per_axis": [1, 2, 2],
        "pool_op_kernel_sizes": SHAPE["strides"],
        "conv_kernel_sizes": SHAPE["kernel_sizes"],
        "spacing": [3.0, 1.3, 1.3],
        "patch_size": [26, 64, 48],
        "normalization_schemes": ["RescaleTo01Normalization", "CTNormalization", "NoNormalization"],
    }
    dataset["labels"] = {"background": 0, "ISUP 1": 1, "ISUP 2": 2, "ISUP 3+": 3, "ignore": 4}
    return "fold_3/checkpoint_final.pth", None


def reoriented(plans, dataset, tiny):
    plans["image_reader_writer"] = "NibabelIOWithReorient"
    tiny["spacing"] = [2.0, 2.4, 2.4]
    return "fold_0/checkpoint_final.pth", (0,)


def batch_norm(plans, dataset, tiny):
    """Its trainer builds another network than the plans describe."""
    return "fold_0/checkpoint_final.pth", (0, 1, 2)


def seeded(trained, folder, change):
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
    from nnunetv2.training.nnUNetTrainer.variants.network_architecture.nnUNetTrainerBN import nnUNetTrainerBN
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    plans, dataset = (json.loads((trained / f"{name}.json").read_text()) for name in ("plans", "dataset"))
    name, mirrors = change(plans, dataset, plans["configurations"]["tiny"])
    (folder / name).parent.mkdir(parents=True)
    (folder / "plans.json").write_text(json.dumps(plans))
    (folder / "dataset.json").write_text(json.dumps(dataset))
    manager = PlansManager(plans)
    outputs = manager.get_label_manager(dataset).num_segmentation_heads
    torch.manual_seed(0)
    trainer = nnUNetTrainerBN if change is batch_norm else nnUNetTrainer
    network = trainer.build_network_architecture(manager, manager.get_configuration("tiny"), 3, outputs)
    for tensor in network.parameters():  # Biases, and the last norm of a residual block, start at 0.
        tensor.data += 0.1 * torch.randn_like(tensor)
    network(3 * torch.randn(2, 3, *plans["configurations"]["tiny"]["patch_size"]))  # Running statistics.
    checkpoint = torch.load(trained / "fold_0/checkpoint_final.pth", weights_only=False)
    checkpoint |= {"network_weights": network.state_dict(), "inference_allowed_mirroring_axes": mirrors}
    torch.save(checkpoint | {"trainer_name": trainer.__name__}, folder / name)
    return folder


def predict(model, scans, out):
    """What `nnUNetv2_predict --save_probabilities` does, without its further processes."""
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(perform_everything_on_device=False, device=CPU, allow_tqdm=False)
    files = sorted(model.glob("fold_*/checkpoint_final.pth")) or list(model.glob("fold_*/*.pth"))
    folds = [file.parent.name.removeprefix("fold_") for file in files]
    predictor.initialize_from_trained_model_folder(str(model), folds, files[0].name)
    out.mkdir(parents=True)
    for scan in scans:
        reader = predictor.plans_manager.image_reader_writer_class()
        image, properties = reader.read_images(sorted(map(str, scan.iterdir())))
        np.save(out / scan.name, predictor.predict_single_npy_array(image, properties, None, None, True)[1])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    work = Path(sys.argv[1])
    os.environ |= {
        f"nnUNet_{name}": str(work / f"nnUNet_{name}") for name in ("raw", "preprocessed", "results")
    }
    os.environ.update(nnUNet_compile="false", nnUNet_def_n_proc="1", nnUNet_n_proc_DA="1")
    scans, trained = sorted((work / "inputs").iterdir()), train(work)
    predict(trained, scans, work / "expected/trained")
    for change in (residual, older, reoriented, batch_norm):
        predict(
            seeded(trained, work / change.__name__, change), scans[:1], work / "expected" / change.__name__
        )
