"""Sounds and their files, and real processors and tiny models of each family."""

import functools
import io

import av
import numpy as np
import soundfile
import torch
import transformers

from streampack import PackedLoader
from tests.media.pictures.models import token_id
from tests.media.pictures.processors import TEMPLATE, VOCAB_SIZE, byte_tokenizer
from tests.media.videos import files
from tests.support import make_config

RATE = 16_000
# The tokenizer is that of the tests for pictures, so that their data blends.
MARKER, BEFORE, AFTER = "<image_soft_token>", "<start_of_image>", "<end_of_image>"
SOUND = token_id(MARKER)
# As Qwen2-Audio's checkpoints do, it numbers the sounds, and knows their parts by a key and not by a type.
QWEN_TEMPLATE = TEMPLATE.replace(
    "MARKER", f"{{% if 'audio' in part %}}Audio {{{{ loop.index }}}}: {BEFORE}{MARKER}{AFTER}\n{{% endif %}}"
)
chat, write = functools.partial(files.chat, question="<audio>What?"), files.write


def sweep(seconds, rate=RATE):
    """A tone that rises, so that no part of it is like another."""
    times = np.arange(round(seconds * rate)) / rate
    return (0.5 * np.sin(2 * np.pi * (200 + 40 * times) * times)).astype(np.float32)


def saved(samples, rate=RATE, format="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format)
    return file.getvalue()


def encoded(samples, rate, format, codec, **options):
    samples = samples.reshape(len(samples), -1)
    layout = "mono" if samples.shape[1] == 1 else "stereo"
    with av.open(file := io.BytesIO(), "w", format=format, options=options) as container:
        track = container.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux(track.encode(frame) + track.encode())
    return file.getvalue()


@functools.cache
def processor(family="qwen2_audio", window=1):
    """A window lasts so many seconds, and Audio Flamingo takes three of them."""
    parts = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=window), byte_tokenizer()
    if family == "qwen2_audio":
        return transformers.Qwen2AudioProcessor(*parts, QWEN_TEMPLATE, MARKER, BEFORE, AFTER)
    template = TEMPLATE.replace("MARKER", MARKER)
    return transformers.AudioFlamingo3Processor(*parts, template, MARKER, max_audio_len=3 * window)


def tiny_model(family="qwen2_audio"):
    """Its weights are large enough for a wrong position or mask to show."""
    torch.manual_seed(0)
    text = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
    text |= {"model_type": "qwen2", "num_hidden_layers": 2, "vocab_size": VOCAB_SIZE}
    audio = {"num_mel_bins": 16, "max_source_positions": 50}
    if family == "qwen2_audio":
        audio |= {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
    else:
        audio |= {
            "hidden_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "intermediate_size": 16,
        }
    config = transformers.AutoConfig.for_model(family, text_config=text, audio_config=audio)
    config.audio_token_id = SOUND
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.data.normal_(std=0.2)
    return model


def loaded(sources):
    """Each sample's decoded sounds, in the order of their keys."""
    seen = {}

    def note(sample):
        seen[sample["__key__"]] = sample["sounds"]
        return sample

    with PackedLoader(make_config(sources, 4096), transform=note) as loader:
        list(loader)
    return [seen[key] for key in sorted(seen)]
