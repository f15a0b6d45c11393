"""Film a moving square, write the clips as chats, and train a small Qwen2-VL to say which way it moves.

python examples/train_video.py
python examples/train_video.py --shuffle-clips    # with the clips of other chats, it cannot learn
"""

import io
import json
from pathlib import Path

import av
import clip_quiz
import numpy as np
from transformers import Qwen2VLConfig, Qwen2VLForConditionalGeneration

WAYS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
QUESTIONS = ["<video>which way", "<video>which way does it move", "<video>does it move"]
SIDE, PATCH, FRAMES = 16, 8, 6  # the real model has patches of 14 pixels
SPECIAL = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TOKENIZER = clip_quiz.make_tokenizer(SPECIAL, [*WAYS, "which", "way", "does", "it", "move"])


def film(way, rng):
    """An MP4 file of a square that sets out from near the middle."""
    picture = np.zeros((SIDE, SIDE, 3), np.uint8)
    picture[6:10, 6:10] = [rng.randint(128, 255) for _ in range(3)]
    start = np.array([rng.randint(-1, 1), rng.randint(-1, 1)])
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", 4, height=SIDE, width=SIDE, thread_count=1)
        for number in range(FRAMES):
            frame = np.roll(picture, start + number * np.array(WAYS[way]), (0, 1))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def save_processor(folder):
    """The files that a checkpoint has, for a few words. Name "Qwen/Qwen2-VL-2B-Instruct" in their place."""
    TOKENIZER.save_pretrained(folder)
    settings = {"processor_class": "Qwen2VLProcessor", "image_processor_type": "Qwen2VLImageProcessor"}
    settings |= {"patch_size": PATCH, "min_pixels": SIDE**2, "max_pixels": SIDE**2}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def make_model():
    """Put `AutoModelForImageTextToText.from_pretrained` here."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    config = Qwen2VLConfig(
        text_config=clip_quiz.text_config(TOKENIZER) | {"rope_parameters": rope},
        vision_config={"depth": 0, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": PATCH},
        image_token_id=TOKENIZER.convert_tokens_to_ids("<|image_pad|>"),
        video_token_id=TOKENIZER.convert_tokens_to_ids("<|video_pad|>"),
    )
    return clip_quiz.make_model(Qwen2VLForConditionalGeneration, config)


def main(argv=None):
    quiz = clip_quiz.Quiz(TOKENIZER, QUESTIONS, list(WAYS), "videos", film)
    args = clip_quiz.parse(argv, __doc__, epochs=6)
    return quiz.run(make_model(), save_processor, args, video_settings={"num_frames": 4})


if __name__ == "__main__":
    main()
