import os
from unittest.mock import patch

import pytest


@pytest.fixture(scope="module", autouse=True)
def environment_restored():
    """Dask sets its workers' variables, such as OMP_NUM_THREADS, in the process that starts them."""
    with patch.dict(os.environ):
        yield
