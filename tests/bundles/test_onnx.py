"""MONAI's export commands, with the arguments that docs/reference/networks.md gives."""

from dataclasses import replace

import monai.bundle
import pytest
import torch

from cspca.networks import RefinedNetwork, build_backbone
from cspca.networks.base import weights_digest
from cspca.networks.mamba import Mixer
from cspca.weights import Weights
from tests.bundles.site import refused

onnxruntime = pytest.importorskip("onnxruntime")

SHAPE = [1, 3, 16, 32, 32]
CONVERTER = {"input_names": ["image"], "output_names": ["pred"], "external_data": False}


def arguments(site, bundle, filepath, **changes):
    return {
        "net_id": "network",
        "bundle_root": str(site.folder / "bundles" / bundle),
        "device": "cpu",
        "config_file": site.config(bundle, "inference"),
        "ckpt_file": str(site.model(bundle)),
        "filepath": str(filepath),
        "input_shape": SHAPE,
        "use_trace": True,
    } | changes


def run_onnx(path, image):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return torch.from_numpy(
        onnxruntime.InferenceSession(path, options).run(["pred"], {"image": image.numpy()})[0]
    )


@pytest.fixture
def image():
    return torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def refined(site, image):
    """The trained bundle, with a head that is not zero whichever epoch its training kept."""
    weights = Weights(site.folder / "bundles" / "p2a_refine")
    network = weights.load_into(RefinedNetwork(build_backbone("compact"))).eval()
    torch.nn.init.normal_(network.head.output.weight, std=0.3, generator=torch.Generator().manual_seed(0))
    state = weights.state | network.state_dict()
    weights.save(state, replace(weights.provenance, sha256=weights_digest(state)), weights.record)
    assert (network(image) - network.backbone(image)).abs().mean() > 0.1
    return network.requires_grad_(False)


@pytest.mark.parametrize(("bundle", "more"), [("backbone_a2", {"optimize": False}), ("p2a_refine", {})])
def test_onnx_runtime_matches_pytorch(site, refined, image, tmp_path, bundle, more):
    path = tmp_path / "model.onnx"
    monai.bundle.onnx_export(**arguments(site, bundle, path), converter_kwargs=CONVERTER | more)
    network = refined if bundle == "p2a_refine" else refined.backbone
    torch.testing.assert_close(run_onnx(path, image), network(image), atol=2e-3, rtol=0)


def test_torchscript_matches_pytorch(site, refined, image, tmp_path):
    monai.bundle.ckpt_export(**arguments(site, "p2a_refine", tmp_path / "model.ts"))
    loaded = torch.jit.load(tmp_path / "model.ts")
    assert "mkldnn" not in str(loaded.inlined_graph)
    torch.testing.assert_close(loaded(image), refined(image), atol=2e-3, rtol=0)


@torch.no_grad()
def test_the_selective_scan_exports(tmp_path):
    torch.manual_seed(0)
    mixer, (example, grid) = Mixer(4).eval(), torch.randn(2, 2, 1, 3, 7, 4)
    mixer.step.bias -= 4  # A long memory, so that every level of the scan counts.
    torch.onnx.export(mixer, (example,), tmp_path / "mixer.onnx", optimize=False, **CONVERTER)
    torch.testing.assert_close(run_onnx(tmp_path / "mixer.onnx", grid), mixer(grid))


@pytest.mark.parametrize("net_id", ["network", "network_def"])
@pytest.mark.parametrize("fault", ["untrained", "partial"])
def test_bad_weights_are_not_exported(site, tmp_path, net_id, fault):
    head = {name: each for name, each in site.state("p2a_refine").items() if "backbone." not in name}
    state = head if fault == "partial" else RefinedNetwork(build_backbone("compact")).state_dict()
    torch.save(state, tmp_path / "bad.pt")
    path = tmp_path / "model.onnx"
    given = arguments(site, "p2a_refine", path, net_id=net_id, ckpt_file=str(tmp_path / "bad.pt"))
    with pytest.raises(RuntimeError, match="Missing key" if fault == "partial" else "are untrained"):
        monai.bundle.onnx_export(**given, converter_kwargs=dict(CONVERTER))
    assert not path.exists()


def test_changed_weights_are_not_exported(site, tmp_path):
    state = site.state("p2a_refine")
    state["head.output.weight"] += 1
    torch.save(state, site.model("p2a_refine"))
    with refused("changed after training"):
        monai.bundle.onnx_export(**arguments(site, "p2a_refine", tmp_path / "model.onnx"))
