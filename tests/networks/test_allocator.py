import platform
import subprocess
import sys

import pytest

PAGE_FAULTS_OF_A_SECOND_TENSOR = """
import resource, torch
from cspca.networks.allocator import reuse_freed_memory

reuse_freed_memory()
torch.ones(2**25)
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
torch.ones(2**24)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_a_freed_tensors_pages_are_reused():
    faults = subprocess.check_output([sys.executable, "-c", PAGE_FAULTS_OF_A_SECOND_TENSOR])
    assert int(faults) < 1000  # Mapped afresh, its 64 MB are 16,384 pages.


IN_ANOTHER_PROGRAM = """
import gc, resource, psutil, torch
from cspca.networks import build_backbone

network, image = build_backbone("compact").requires_grad_(False), torch.ones(1, 3, 24, 160, 160)
faults = []
for _ in range(4):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    network(image)
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
held = psutil.Process().memory_info().rss
del network
gc.collect()
print(min(faults), (held - psutil.Process().memory_info().rss) // 2**20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_a_network_in_another_program_reuses_its_pages_and_gives_them_back():
    faults, returned_mb = map(
        int, subprocess.check_output([sys.executable, "-c", IN_ANOTHER_PROGRAM]).split()
    )
    assert faults < 5000  # One feature map of 39 MB is 9,600 pages.
    assert returned_mb > 80


WITH_LITTLE_ADDRESS_SPACE = """
import resource, psutil, torch
from cspca.networks.allocator import reserve_memory

resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29,) * 2)
reserve_memory(owner := torch.nn.Identity(), 2**32)
print(len(bytes(2**28)))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_a_reserve_that_does_not_fit_is_done_without():
    assert int(subprocess.check_output([sys.executable, "-c", WITH_LITTLE_ADDRESS_SPACE])) == 2**28
