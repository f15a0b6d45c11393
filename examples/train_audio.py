"""Record tones, write the clips as chats, and train a small Qwen2-Audio to say whether one is high or low.

python examples/train_audio.py
python examples/train_audio.py --shuffle-clips    # with the clips of other chats, it cannot learn
"""

import io

import clip_quiz
import numpy as np
import soundfile
from transformers import (
    Qwen2AudioConfig,
    Qwen2AudioForConditionalGeneration,
    Qwen2AudioProcessor,
    WhisperFeatureExtractor,
)

PITCHES = {"low": (150, 600), "high": (1200, 4000)}  # in Hz
QUESTIONS = ["<audio>which pitch", "<audio>which pitch has this tone", "<audio>this tone"]
RATE, MEL_BINS = 22_050, 16  # the writer resamples to the model's rate
SPECIAL = ["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"]
TOKENIZER = clip_quiz.make_tokenizer(SPECIAL, [*PITCHES, "which", "pitch", "has", "this", "tone"])


def record(pitch, rng):
    """A FLAC file of a tone with any length and loudness."""
    times = np.arange(0, rng.uniform(0.2, 0.6), 1 / RATE)
    tone = rng.uniform(0.1, 0.9) * np.sin(2 * np.pi * rng.uniform(*PITCHES[pitch]) * times)
    soundfile.write(file := io.BytesIO(), tone, RATE, format="FLAC")
    return file.getvalue()


def make_processor(folder):
    """It takes one second, and the real one 30. Name "Qwen/Qwen2-Audio-7B-Instruct" in its place."""
    extractor = WhisperFeatureExtractor(feature_size=MEL_BINS, chunk_length=1)
    return Qwen2AudioProcessor(extractor, TOKENIZER, TOKENIZER.chat_template)


def make_model():
    """Put `Qwen2AudioForConditionalGeneration.from_pretrained` here."""
    encoder = {"num_mel_bins": MEL_BINS, "max_source_positions": 50, "d_model": 16, "encoder_layers": 0}
    config = Qwen2AudioConfig(
        text_config=clip_quiz.text_config(TOKENIZER),
        audio_config=encoder,
        audio_token_index=TOKENIZER.convert_tokens_to_ids("<|AUDIO|>"),
    )
    return clip_quiz.make_model(Qwen2AudioForConditionalGeneration, config)


def main(argv=None):
    quiz = clip_quiz.Quiz(TOKENIZER, QUESTIONS, list(PITCHES), "audios", record)
    return quiz.run(make_model(), make_processor, clip_quiz.parse(argv, __doc__, epochs=3))


if __name__ == "__main__":
    main()
