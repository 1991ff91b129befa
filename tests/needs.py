"""What a test needs beyond the package: programs, other environments and real data."""

import os

import pytest


def require(is_there, what):
    """A test that lacks it skips, or fails where every test must run."""
    if not is_there:
        (pytest.fail if os.environ.get("CSPCA_REQUIRE_ALL_TESTS") else pytest.skip)(f"needs {what}")
