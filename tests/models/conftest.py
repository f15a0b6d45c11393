import pytest

from benchmarks.models import write_samples


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A config for one batch of several rows, and its samples' ids by key."""
    return write_samples(str(tmp_path_factory.mktemp("probe") / "shards"))
