import pytest

from tests.plan.support import write_source
from tests.support import random_lengths


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Three sources' folders, which no test changes, and their samples' lengths by number."""
    root, folders, lengths = tmp_path_factory.mktemp("corpus"), {}, {}
    for at, (name, count) in enumerate({"web": 400, "code": 150, "math": 60}.items()):
        folders[name] = root / name
        lengths[name] = write_source(root / name, random_lengths(count, 40, at), 1000 * at, per_shard=50)
    return folders, lengths


@pytest.fixture
def weighted(corpus):
    """Makes a config's sources from weights by name."""
    return lambda **weights: {name: (corpus[0][name], {"weight": own}) for name, own in weights.items()}
