import pytest

from tests.robustness.readers import furnish


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Where a sample is saved, beside all that it refers to."""
    made = tmp_path_factory.mktemp("samples")
    furnish(made)
    return made
