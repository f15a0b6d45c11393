"""Small real videos, processors' folders, and what a loader makes of chats about them."""

import io
import json
from fractions import Fraction

import av
import numpy as np

from streampack import PackedLoader, ShardWriter
from tests.media.pictures.processors import TEMPLATE, byte_tokenizer, marker
from tests.support import make_config

FAMILIES = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL", "qwen3_vl": "Qwen3VL"}
VIDEO_TEMPLATE = TEMPLATE.replace(
    "{% else %}MARKER",
    "{% elif part.type == 'video' %}"
    + marker("qwen").replace("image", "video")
    + "{% else %}"
    + marker("qwen"),
)


def frames_of(count, height=16, width=24, seed=0):
    """A picture of noise that drifts, with each frame's number in black and white along its top."""
    still = np.random.default_rng(seed).integers(0, 256, (height // 2, width // 2, 3), np.uint8)
    still = still.repeat(2, 0).repeat(2, 1)
    frames = np.stack([np.roll(still, number, 1) for number in range(count)])
    bits = np.arange(count)[:, None] >> np.arange(width) * 12 // width & 1
    frames[:, :4] = 255 * bits[:, None, :, None]
    return frames


def numbers_of(frames):
    """The numbers that `frames_of` has drawn."""
    width = frames.shape[2]
    return ((frames[:, 1, width // 24 :: width // 12, 1] > 127) << np.arange(12)).sum(1).tolist()


def encode(
    frames, format="mp4", codec="libx264", fps=10, *, ticks=None, sound=0, turn=None, mux=None, **options
):
    """`ticks` are the frames' times, in units of 1 / fps, and `sound` is the seconds of a track in AAC."""
    with av.open(file := io.BytesIO(), "w", format=format, options=mux or {}) as container:
        if codec == "libx264":
            options = {"crf": "10", "g": "12", "bf": "2", "b_strategy": "0", "sc_threshold": "0"} | options
        video = container.add_stream(codec, Fraction(fps), options=options)
        video.height, video.width, video.thread_count = *frames.shape[1:3], 1
        video.pix_fmt = {"gif": "rgb8", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
        if turn:
            video.set_display_rotation(**turn)
        audio = sound and container.add_stream("aac", 8000, layout="mono")
        for tick, pixels in zip(ticks or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = tick, 1 / Fraction(fps)
            container.mux(video.encode(frame))
        container.mux(video.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), np.float32), "fltp", "mono")
            silence.sample_rate = 8000
            container.mux(audio.encode(silence) + audio.encode())
    return file.getvalue()


def from_the_start(data):
    """All of a file's frames, as a player decodes them."""
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def checkpoint(folder, family="qwen2_vl"):
    """A processor's files, as older checkpoints have them. No frame of these tests is resized."""
    byte_tokenizer().save_pretrained(folder)
    settings = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1 << 22}}
    settings |= {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": f"{FAMILIES[family]}Processor",
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(VIDEO_TEMPLATE)
    return str(folder)


def chat(question="<video>What?", answer="That.", **columns):
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": turns, **columns}


def write(folder, processor, records, **options):
    with ShardWriter(str(folder), processor=processor, **options) as writer:
        writer.write_all({"__key__": f"{number:03d}"} | record for number, record in enumerate(records))
    return str(folder)


def loaded(sources, **sections):
    """Each sample's decoded videos, in the order of their keys."""
    seen = {}

    def note(sample):
        seen[sample["__key__"]] = sample["videos"]
        return sample

    with PackedLoader(make_config(sources, 1 << 15, **sections), transform=note) as loader:
        list(loader)
    return [seen[key] for key in sorted(seen)]
