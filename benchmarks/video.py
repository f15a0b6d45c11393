"""16 frames from clips of a minute, beside decoding from the start and Energon's decoder.

Each side ends with the same frames, resized with Pillow, in this process. Ours is the whole loader, with
float32 patches; the peers only decode and resize, and may use all cores. Writing the shards is timed apart.
"""

import argparse
import io
import json
import tempfile
import time
from pathlib import Path

import av
import numpy as np
from megatron.energon.av import AVDecoder
from PIL import Image
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from benchmarks.timing import race, table
from streampack import PackedLoader, ShardWriter

HEIGHT, WIDTH, FPS, SECONDS, FRAMES = 360, 640, 30, 60, 16
RESIZED = 644, 364  # as Qwen2-VL has it
CHOSEN = [number * FPS * SECONDS // FRAMES for number in range(FRAMES)]
# A keyframe's distance from the next: x264's default, and that of a stream. Then the bits in a second.
ENCODINGS = [(250, 800_000), (60, 800_000), (250, 150_000), (250, 40_000)]


def film(group, bit_rate):
    """A camera that pans over smooth noise. One group of frames is repeated, since encoding is slow."""
    rng = np.random.default_rng(0)
    scene = Image.fromarray(rng.integers(0, 256, (40, 80, 3), np.uint8)).resize((2 * WIDTH, 2 * HEIGHT))
    options = {"preset": "veryfast", "g": str(group), "sc_threshold": "0"}
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("libx264", FPS, options, height=HEIGHT, width=WIDTH, bit_rate=bit_rate)
        crops = (scene.crop((2 * at, at, 2 * at + WIDTH, at + HEIGHT)) for at in range(group))
        frames = [*map(av.VideoFrame.from_image, crops), None]
        packets = [(bytes(p), p.pts, p.dts, p.is_keyframe) for frame in frames for p in stream.encode(frame)]
        for number in range(FPS * SECONDS):
            (data, pts, dts, is_keyframe), shift = packets[number % group], number - number % group
            packet = av.Packet(data)
            packet.stream, packet.time_base, packet.is_keyframe = (
                stream,
                stream.codec_context.time_base,
                is_keyframe,
            )
            packet.pts, packet.dts = pts + shift, dts + shift
            container.mux(packet)
    return file.getvalue()


def save_processor(folder):
    special = ["<end>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(["?", *special])}, "?"))
    words.add_special_tokens(special)
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)
    settings = {"processor_class": "Qwen2VLProcessor", "image_processor_type": "Qwen2VLImageProcessor"}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(settings))


def from_the_start(data):
    with av.open(io.BytesIO(data)) as container:
        container.streams.video[0].thread_type = "AUTO"
        numbered = zip(range(CHOSEN[-1] + 1), container.decode(video=0), strict=False)
        return [frame.to_image().resize(RESIZED) for number, frame in numbered if number in CHOSEN]


def by_energon(data):
    clips, _ = AVDecoder(io.BytesIO(data)).get_video_clips([(at, at) for at in CHOSEN], "frames")
    return [Image.fromarray(clip[0].permute(1, 2, 0).numpy()).resize(RESIZED) for clip in clips]


def by_loader(loader):
    loader.rewind()
    return [batch.model_inputs()["pixel_values_videos"] for batch in loader]


def measure(folder, group, bit_rate, rounds):
    data, shards = film(group, bit_rate), Path(folder, f"{group}-{bit_rate}")
    with ShardWriter(
        shards, processor=f"{folder}/processor", video_settings={"num_frames": FRAMES}
    ) as writer:
        began = time.perf_counter()
        writer.write({"text": "?", "video": data})
        writing = time.perf_counter() - began
    stored = sum(file.stat().st_size for file in shards.rglob("*") if file.is_file())
    with PackedLoader(
        {"data": {"sources": str(shards)}, "packing": {"max_input_seq_length": 4096}}
    ) as loader:
        contenders = {"ours": lambda: by_loader(loader), "start": lambda: from_the_start(data)}
        seconds = race(contenders | {"energon": lambda: by_energon(data)}, rounds)
    return [
        f"{bit_rate // 1000} kbit/s, keyframes {group} apart",
        *(f"{1 / each:.2f}" for each in seconds.values()),
        *(f"{seconds[peer] / seconds['ours']:.1f}" for peer in ("start", "energon")),
        f"{writing:.1f}",
        f"{stored / len(data):.2f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        save_processor(f"{folder}/processor")
        rows = [measure(folder, *encoding, rounds) for encoding in ENCODINGS]
    header = ["H.264", "Streampack", "From the start", "Energon", "Times the former", "Times Energon"]
    title = f"Clips a second: {FRAMES} frames from {SECONDS} seconds of {WIDTH} x {HEIGHT}"
    table(title, [*header, "Seconds to write", "Stored / file"], rows)


if __name__ == "__main__":
    main()
