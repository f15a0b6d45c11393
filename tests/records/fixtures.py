import pytest

from streampack.config.prepare import PrepareConfig
from streampack.records.tokenizers.tokenizer import load_tokenizer
from tests.write.support import trl_templates


@pytest.fixture(scope="session")
def chatml(build_tokenizer):
    return load_tokenizer(build_tokenizer())


@pytest.fixture(scope="session")
def with_trl_template(build_tokenizer):
    def load(name, **options):
        return load_tokenizer(
            build_tokenizer(), PrepareConfig(chat_template=trl_templates() / f"{name}.jinja", **options)
        )

    return load


@pytest.fixture(scope="session")
def smollm():
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError as error:
        pytest.skip(f"the Hugging Face Hub cannot be reached: {error}")
