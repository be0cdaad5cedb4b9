import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """A state directory for each test, and this virtualenv as the user's toolchain."""
    state = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("REHEARSE_HOME", str(state))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    return state
