import pytest

from streampack.media.processor import ProcessorParts
from tests.media.videos.files import checkpoint


@pytest.fixture(scope="session")
def qwen2(tmp_path_factory):
    """It takes every frame."""
    return ProcessorParts.load(checkpoint(tmp_path_factory.mktemp("qwen2")))


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    return ProcessorParts.load(checkpoint(tmp_path_factory.mktemp("qwen3"), "qwen3_vl"))
