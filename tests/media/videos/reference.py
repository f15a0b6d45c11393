"""What transformers' own processors make of some chats. They need torchvision, so this is a process apart.

`make test` puts torchvision where only this file finds it, since it may not suit the build of torch.
"""

import itertools
import sys
import types
from fractions import Fraction
from pathlib import Path
from unittest import mock

TORCHVISION = Path(sys.prefix, "reference")
# Each chat's question, and for each of its videos the number of frames, their rate, height and width.
CHATS = [
    ("<video>Which way?", [(25, 10, 16, 24)]),
    ("Nothing to see", []),
    ("First <video>, then <image> and <video>?", [(31, Fraction(30000, 1001), 16, 16), (67, 12, 8, 24)]),
    ("<video>", [(7, 2, 90, 50)]),
    ("<image>?", []),
]
SHAPES = list(
    itertools.product(
        [2, 5, 75, 1801, 40_000], [12.5, 29.97], [(20, 300), (90, 160), (720, 1280), (2160, 3840)]
    )
)
SETTINGS = [
    {},
    {"do_sample_frames": True, "fps": 2, "cap_pixels_per_frame": True},
    {"do_sample_frames": True, "fps": 0.7, "temporal_patch_size": 4, "max_frames": 50},
    {
        "do_sample_frames": True,
        "fps": None,
        "num_frames": 2,
        "size": {"shortest_edge": 4096, "longest_edge": 1 << 24},
    },
]


def parts_of(question):
    pieces = question.replace("<", "|<").replace(">", ">|").split("|")
    return [
        {"type": each[1:-1]} if each[0] == "<" else {"type": "text", "text": each} for each in pieces if each
    ]


def main(folder):
    sys.path.append(str(TORCHVISION))
    sys.modules["torchvision._meta_registrations"] = types.ModuleType("none")  # for its compiled operators
    import torch
    import transformers
    from transformers.video_utils import VideoMetadata

    from streampack.config.prepare import PrepareConfig
    from streampack.media.processor import ProcessorParts
    from streampack.media.videos.kind import VIDEO_KIND
    from streampack.records.tokenizers.expansion import open_expanders
    from tests.media.pictures.processors import byte_tokenizer, noise
    from tests.media.videos.files import FAMILIES, VIDEO_TEMPLATE, chat, encode, frames_of, from_the_start

    for number, (_, videos) in enumerate(CHATS):
        for at, (count, fps, height, width) in enumerate(videos):
            (folder / f"{number}-{at}.mp4").write_bytes(encode(frames_of(count, height, width), fps=fps))
    noise(16, 24).save(folder / "picture.png")
    results = {}
    for family, name in FAMILIES.items():
        kind = (
            transformers.Qwen3VLVideoProcessor if family == "qwen3_vl" else transformers.Qwen2VLVideoProcessor
        )
        size = {"shortest_edge": 64, "longest_edge": 6000 if family == "qwen3_vl" else 500}
        processor = getattr(transformers, f"{name}Processor")(
            transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=768),
            byte_tokenizer(),
            kind(patch_size=4, size=size, do_sample_frames=True, fps=2),
            chat_template=VIDEO_TEMPLATE,
        )
        processor.save_pretrained(folder / family)
        inputs = []
        for number, (question, videos) in enumerate(CHATS):
            media = {"images": [noise(16, 24)]} if "<image>" in question else {}
            if videos:
                files = [folder / f"{number}-{at}.mp4" for at in range(len(videos))]
                media["videos"] = [from_the_start(file.read_bytes()) for file in files]
                media["video_metadata"] = [VideoMetadata(count, float(fps)) for count, fps, *_ in videos]
            text = processor.apply_chat_template(chat(parts_of(question))["messages"])
            inputs.append(dict(processor(text=[text], **media, return_tensors="pt")))
        rules = []
        for settings, (count, fps, sides) in itertools.product(SETTINGS, SHAPES):
            own = kind(**settings)
            try:
                frames = (
                    own.sample_frames(VideoMetadata(count, fps), num_frames=own.num_frames)
                    if own.do_sample_frames
                    else range(count)
                )
                clip = types.SimpleNamespace(shape=(1, len(frames), 3, *sides))
                factors = own.patch_size * own.merge_size, own.temporal_patch_size
                with mock.patch.object(
                    kind.__base__, "resize", lambda _, size, **rest: size
                ):  # with no pixels
                    size = own.resize(clip, own.size, None, *factors, own.cap_pixels_per_frame)
                rules.append((list(map(int, frames)), (size.height, size.width)))
            except (ValueError, ZeroDivisionError):  # too few frames for one step
                rules.append(None)
        results[family] = inputs, rules
        trained = open_expanders(
            ProcessorParts.of(processor), PrepareConfig(video_settings={"num_frames": 2})
        )[0]
        VIDEO_KIND.adopt_settings(processor, trained)
        VIDEO_KIND.save_settings(folder, trained)
        for adopted in (processor.video_processor, transformers.AutoVideoProcessor.from_pretrained(folder)):
            assert adopted([frames_of(9)])["video_grid_thw"].tolist() == [[1, 4, 6]]
    torch.save(results, folder / "results.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
