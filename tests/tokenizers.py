"""A tokenizer that needs no download."""

import pytest

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="session")
def build_tokenizer():
    """Makes a small real BPE tokenizer whose pad token is its EOS. It needs no download."""
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    def build(template=CHATML, *, add_bos=False, specials=(), words="Hi there, it is fine today."):
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            special_tokens=["<s>", "<|im_start|>", "<|im_end|>"],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator([f"system user assistant Assistant: {words}"], trainer)
        backend.add_special_tokens([AddedToken(token, rstrip=True) for token in specials])
        bos = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
        backend.post_processor = bos if add_bos else processors.ByteLevel(trim_offsets=True)
        return PreTrainedTokenizerFast(
            tokenizer_object=backend,
            bos_token="<s>",
            eos_token="<|im_end|>",
            pad_token="<|im_end|>",
            chat_template=template,
        )

    return build
