import gc

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast, TrainingArguments
from trl import SFTConfig

from examples.common import make_model, make_optimizer
from streampack import PackedLoader, load_config
from streampack.integrations.sft_trainer import PackedSFTTrainer
from streampack.integrations.trainer import PackedTrainer
from tests.integrations.training import (
    EPOCHS,
    VOCAB_SIZE,
    write_course,
)


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Each `train` collects garbage, and walking all imported modules takes longer than the training."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return write_course(tmp_path_factory.mktemp("course") / "data")


@pytest.fixture
def make_trainer(config, tmp_path):
    def make(kind=PackedTrainer, overrides=(), *, model=None, options=None, **settings):
        model = model or make_model(VOCAB_SIZE)
        settings = {
            "num_train_epochs": EPOCHS,
            "gradient_accumulation_steps": 2,
            "max_grad_norm": 0,
            "save_strategy": "no",
            "logging_steps": 1,
            "logging_nan_inf_filter": False,
            "use_cpu": True,
            "bf16": False,
            "disable_tqdm": True,
            "report_to": "none",
        } | settings
        options = {
            "train_dataset": PackedLoader(load_config(config, overrides)),
            "optimizers": (make_optimizer(model), None),
        } | (options or {})
        if kind is not PackedSFTTrainer:
            return kind(model, TrainingArguments(str(tmp_path), **settings), **options)
        words = Tokenizer(models.WordLevel({"<end>": 0}, "<end>"))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
        return kind(model, SFTConfig(str(tmp_path), **settings), **{"processing_class": tokenizer} | options)

    return make
