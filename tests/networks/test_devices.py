import os
import re

import pytest
import torch

from analysis.errors import InputError
from cspca.cli import main
from cspca.networks.devices import Card, check_device, unused_gpu, what_to_install

without_cuda = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a PyTorch that finds no GPU")


@pytest.fixture
def v100(tmp_path, monkeypatch):
    """A driver's answer, in the form that nvidia-smi's manual gives."""
    (program := tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\necho 'Tesla V100-SXM2-16GB, 535.104.05, 7.0'\n"
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("card", "advice"),
    [
        (Card("V100", 580, 7.0), r"CUDA 12.6 build \(cu126\)\.$"),
        (Card("A100", 535, 8.0), r"CUDA 12.6 build \(cu126\)\.$"),
        (Card("A100", 510, 8.0), "CUDA 12.6.*driver 525 or newer in place of 510"),
        (Card("H100", 580, 9.0), r"CUDA 13 build\.$"),
        (Card("RTX 5090", 570, 12.0), "CUDA 13.*driver 580 or newer in place of 570"),
    ],
)
def test_the_advice_fits_the_card_and_its_driver(card, advice):
    assert re.search(advice, what_to_install(card))


@without_cuda
def test_a_gpu_that_pytorch_cannot_use_is_named_unless_it_was_hidden(v100, monkeypatch):
    assert re.search("cannot use the Tesla V100.*cu126", unused_gpu())
    with pytest.raises(InputError, match=r"--device cuda cannot be used here.*cu126"):
        check_device("cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert unused_gpu() is None


@without_cuda
def test_doctor_gives_each_recipes_hours_and_memory(v100, capsys):
    assert main(["doctor", "--studies", "1000"]) == 1
    printed = capsys.readouterr().out
    assert "cannot use the Tesla V100" in printed
    step, hours, memory = map(
        float, re.search(r"paper +(\S+) s +(\S+) h +(\S+) GB", printed.replace(",", "")).groups()
    )
    assert hours == pytest.approx(step * 300 * (680 + 4 * 204) / 2 / 3600, rel=0.02)
    assert 1 < memory < 10
