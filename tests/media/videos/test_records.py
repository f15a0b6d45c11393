"""Every way of giving a video leads to the same frames, and a long one is stored once."""

import base64
import json
import shutil
import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from streampack import PackedLoader, load_config
from streampack.catalog.opening import open_sources
from streampack.cli.main import main
from streampack.errors import ConfigError, InputError, ShardError, StateError
from streampack.media.videos import storing
from streampack.media.videos.clip import read_clip
from tests.formats.tar.tars import write_tar
from tests.media.pictures.processors import byte_tokenizer, encoded, noise
from tests.media.videos.files import (
    chat,
    checkpoint,
    encode,
    frames_of,
    from_the_start,
    loaded,
    numbers_of,
    write,
)
from tests.servers import FileServer
from tests.support import keys_of, make_config
from tests.write.support import convert, problems_in, samples_in, save

FRAMES = frames_of(20)
CLIP = encode(FRAMES)
STILLS = {f"{number}.png": encoded(Image.fromarray(FRAMES[number])) for number in (3, 5, 9)}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, data in {"clip.mp4": CLIP, **STILLS}.items():
        save(Path(name), data)


def numbers(folder):
    return [[numbers_of(video.frames) for video in videos] for videos in loaded(folder)]


def parts(*media, **columns):
    return chat([*media, {"type": "text", "text": "What?"}], **columns)


def test_all_forms_of_a_file_give_one_sample(qwen2):
    address = "data:video/mp4;base64," + base64.b64encode(CLIP).decode()
    records = [
        chat(video="clip.mp4"),
        chat(videos=[CLIP]),
        chat(videos=[{"bytes": CLIP, "path": None}]),
        chat(video=address),
        parts({"type": "video"}, videos=["clip.mp4"]),
        parts({"type": "video", "video": "clip.mp4"}),
        parts({"type": "video_url", "video_url": {"url": address}}),
        parts({"inline_data": {"mime_type": "video/mp4", "data": base64.b64encode(CLIP).decode()}}),
    ]
    samples = samples_in(write("out", qwen2, records)).values()
    assert len({(each["input_ids"].tobytes(), each["video.0.clip"]) for each in samples}) == 1
    assert numbers("out") == [[list(range(20))]] * len(records)


def test_ranges_and_rates_are_read_wherever_they_are_given(qwen2):
    cut = {"video_start": 0.5, "video_end": 0.9}
    records = [
        chat(video="clip.mp4", **cut),
        chat(video={"path": "clip.mp4", "start": 0.5, "end": 0.9}),
        parts({"type": "video", "video": "clip.mp4", **cut}),
        parts({"type": "video", **cut}, video="clip.mp4"),
        chat("<video><video>", videos=["clip.mp4"] * 2, video_start=["1.8", ""], video_end=[2.3, 0.2]),
        parts({"type": "video", "video": "clip.mp4", "fps": 2}),
        chat(video="clip.mp4", fps=2, video_end=0.4),  # a column tells the file's own rate
    ]
    expected = [[[5, 6, 7, 8]]] * 4 + [[[18, 19], [0, 1]], [[0, 5, 10, 15]], [[0, 1, 2, 3]]]
    assert numbers(write("out", qwen2, records)) == expected


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (chat(video="clip.mp4", video_end=4), "lasts 2.00 seconds, and so has no range from 0 to 4"),
        (chat(video="clip.mp4", video_start=1, video_end=1), "has no range"),
        (chat(video="clip.mp4", video_start="0:01"), "has the start '0:01'"),
        (chat(video="clip.mp4", start=1), "'start' may be the start of a part"),
        (chat("<video><video>", video="clip.mp4"), "has 1 video, but marks the place of 2"),
        (chat("What is it? <video>"), "looks like a mark for media"),
        (chat("What?", file_name="clip.mp4"), "looks like a video"),
        (chat(video=list(STILLS)), "list of frames with no rate"),
        (chat(video=["3.png", encoded(noise(8, 8))], fps=1), "frames of 2 sizes"),
        (chat(video=["3.png", "4.png"], fps=1), r"picture 2 of video 1 \('4.png'\) is no file"),
        (chat(video="../clip.mp4"), "lies outside"),
    ],
)
def test_what_cannot_be_meant_is_refused(qwen3, record, message):
    with pytest.raises((InputError, ConfigError), match=message):
        write("out", qwen3, [record])


def test_a_list_of_frames_keeps_its_rate_and_is_not_sampled_again(qwen3):
    records = [
        chat(video=list(STILLS), fps=0.25),
        chat(videos=[list(STILLS.values())]),
        parts({"type": "video", "video": list(STILLS), "sample_fps": 0.25}),
        chat(video=FRAMES[[3, 5, 9]]),
    ]
    folder = write("out", qwen3, records, video_settings={"frames_fps": 0.25})
    assert numbers(folder) == [[[3, 5, 9]]] * 4
    for sample in samples_in(folder).values():
        text = byte_tokenizer().decode(sample["input_ids"]).replace("<|video_pad|>", "")
        assert text.startswith("user: <2.0 seconds><|vision_start|><|vision_end|><8.0 seconds>")


def test_the_command_reads_tar_members_and_parquet_and_sets_bad_records_aside():
    members = [("a.json", json.dumps(chat()).encode()), ("a.mp4", CLIP)]
    members += [("b.json", json.dumps(chat(video=list(STILLS))).encode())]
    members += [(f"b.{name}", data) for name, data in STILLS.items()]
    write_tar(Path("in/0.tar"), [*members, ("c.json", json.dumps(chat()).encode()), ("c.mp4", CLIP[:-300])])
    pq.write_table(pa.Table.from_pylist([chat(video={"bytes": CLIP, "path": "gone.mp4"})]), "in/1.parquet")
    options = [
        "--processor",
        checkpoint(Path("model")),
        "--video-setting",
        "num_frames=2",
        "--on-error",
        "skip",
    ]
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["write", "in/0.tar", "in/1.parquet", "--out", "out", *options])
    assert sorted(numbers("out")) == [[[0, 10]], [[0, 10]], [[3, 5, 9]]]
    assert "video 1 is damaged" in Path("out/rejects.jsonl").read_text() and not problems_in("out")


def test_a_raw_folder_may_have_its_pictures_in_one_file_and_its_videos_in_another():
    save(Path("pictures.jsonl"), [chat("<image>", image="3.png")])
    save(Path("videos.jsonl"), [chat(video="clip.mp4")])
    prepare = {"processor": checkpoint(Path("model"))}
    folder, apart = (
        open_sources(load_config(make_config(sources, prepare=prepare))).processor
        for sources in ("*s.jsonl", ["pictures.jsonl", "videos.jsonl"])
    )
    assert folder == apart and folder.family and list(folder.others) == ["videos"]


def test_a_raw_source_depends_on_the_video_settings_only_if_it_has_video():
    save(Path("videos.jsonl"), [chat(video=list(STILLS)), chat(video="clip.mp4")])
    save(Path("pictures.jsonl"), [chat("<image>", image="3.png")])
    config = make_config(["videos.jsonl", "pictures.jsonl"], prepare={"processor": checkpoint(Path("model"))})

    def folders():
        return [lease.folder for _, lease in open_sources(load_config(config)).prepared]

    first = folders()
    settings = {"video_processor_type": "Qwen2VLVideoProcessor", "patch_size": 4, "max_pixels": 200}
    save(Path("model/video_preprocessor_config.json"), json.dumps(settings))
    second = folders()
    assert second[0] != first[0] and second[1] == first[1]
    save(Path("5.png"), STILLS["9.png"])
    assert folders()[0] != second[0]


def test_new_video_settings_reach_only_the_files_with_video_in_a_raw_folder():
    save(Path("pictures.jsonl"), [chat("<image>", image="3.png")])
    save(Path("videos.jsonl"), [chat(video="clip.mp4")])
    prepare = {"processor": checkpoint(Path("model"))}

    def opened(sources):
        return open_sources(load_config(make_config(sources, prepare=prepare)))

    before, config = opened("*s.jsonl"), make_config("*s.jsonl", 512, prepare=prepare)
    state = PackedLoader(config).state_dict()
    settings = {"video_processor_type": "Qwen2VLVideoProcessor", "patch_size": 4, "max_pixels": 200}
    save(Path("model/video_preprocessor_config.json"), json.dumps(settings))
    after = opened("*s.jsonl")
    assert after.processor.others == opened("videos.jsonl").processor.others != before.processor.others
    assert after.shards[0].url == before.shards[0].url
    with pytest.raises(StateError, match="its files or the processor's settings for videos changed"):
        PackedLoader(config).load_state_dict(state)


@pytest.fixture(scope="module")
def long():
    return encode(frames_of(600, 32, 48), g="50")


def size_of(folder, pattern="*"):
    return sum(file.stat().st_size for file in Path(folder).rglob(pattern) if file.is_file())


def test_chats_about_one_long_video_share_it_across_parts_and_appends(qwen2, long, monkeypatch):
    monkeypatch.setattr(storing, "_SHARED_FILE_BYTES", len(long) // 8)
    save(Path("long.mp4"), long)
    records = [chat(video="long.mp4", video_start=start, video_end=start + 9) for start in range(20)]
    write("out", qwen2, records[:12], max_shard_samples=5)
    write(
        "out", qwen2, [each | {"__key__": f"1{at:02d}"} for at, each in enumerate(records[12:])], append=True
    )
    assert 0.3 * len(long) < size_of("out", "*.media") < 0.7 * len(long)  # they span half of it
    Path("long.mp4").unlink()
    shutil.move("out", "moved")
    expected = [[list(range(10 * start, 10 * start + 90))] for start in range(20)]
    assert numbers("moved") == expected and not problems_in("moved")
    with FileServer("moved") as server:
        assert numbers(server.url) == expected
    write("moved", qwen2, [chat(video=CLIP)], overwrite=True)
    assert not size_of("moved", "*.media")


@pytest.mark.slow
@pytest.mark.long
def test_the_parts_of_a_job_and_a_bucket_share_a_video_too(qwen2, long):
    save(Path("long.mp4"), long)
    records = [chat(video="long.mp4", video_start=start, video_end=start + 0.2) for start in range(6)]
    expected = [[[10 * start, 10 * start + 1]] for start in range(6)]
    source = save(Path("in.jsonl"), records)
    convert(source, "out", None, processor=qwen2, shuffle=True, processes=2, max_shard_samples=2)
    assert sorted(numbers("out")) == expected and len(list(Path("out/shared-media").iterdir())) == 1
    assert numbers(write(f"memory://{uuid.uuid4().hex}/out", qwen2, records)) == expected


def test_sparse_frames_are_stored_without_loss_and_need_no_others(qwen2, long):
    folder = write("out", qwen2, [chat(video=long)] * 3, video_settings={"num_frames": 8})
    assert all(np.array_equal(video.frames, from_the_start(long)[::75]) for [video] in loaded(folder))
    [shared] = Path("out/shared-media").iterdir()
    own = next(iter(samples_in(folder).values()))["video.0.shared"].partition(b"\n")[2]
    assert len(read_clip(own + shared.read_bytes())[1]) == 8


def test_a_shared_file_that_is_damaged_or_missing_is_named_or_skipped(qwen2, long):
    folder = write("out", qwen2, [chat(video=long, video_end=1), chat(video=CLIP)])
    [shared] = Path("out/shared-media").iterdir()
    for spoil, message in (
        (lambda: shared.write_bytes(bytes(len(long))), "fails its checksum"),
        (shared.unlink, "is missing"),
    ):
        spoil()
        with pytest.raises(ShardError, match=f"sample '000'.*{shared.name} {message}"):
            keys_of(PackedLoader(make_config(folder, 512)))
        with pytest.warns(UserWarning, match=message):
            assert keys_of(PackedLoader(make_config(folder, 512, loader={"on_error": "skip"}))) == ["001"]
        assert any(message in problem for problem in problems_in(folder))
