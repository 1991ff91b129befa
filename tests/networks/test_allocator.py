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
