"""The containers and codecs that users have, and the files that must be refused."""

import socket

import numpy as np
import pytest

from streampack.errors import InputError
from streampack.media.videos import track
from streampack.media.videos.kind import VideoKind
from tests.media.pictures.processors import encoded, noise
from tests.media.videos.files import chat, encode, frames_of, from_the_start, loaded, numbers_of, write

FRAMES = frames_of(40, 64, 96)
FILES = {
    "B-frames": {},
    "open groups": {"x264-params": "open-gop=1:b-pyramid=normal", "bf": "3"},
    "a longer sound track": {"sound": 6},
    "fragments": {"mux": {"movflags": "frag_keyframe+empty_moov"}},
    "Matroska with sound": {"format": "matroska", "sound": 6},
    "VP9": {"format": "webm", "codec": "libvpx-vp9", "g": "12", "cpu-used": "8"},
    "VP8 with hidden frames": {
        "format": "webm",
        "codec": "libvpx",
        "auto-alt-ref": "1",
        "lag-in-frames": "8",
    },
    "live WebM": {"format": "webm", "codec": "libvpx", "mux": {"live": "1"}},
    "H.265": {
        "codec": "libx265",
        "x265-params": "keyint=12:log-level=none:pools=none",
        "preset": "ultrafast",
    },
    "AVI with B-frames": {"format": "avi"},
    "MPEG-4 in AVI": {"format": "avi", "codec": "mpeg4", "bf": "2"},
    "a transport stream": {"format": "mpegts"},
    "MJPEG": {"format": "mov", "codec": "mjpeg"},
    "GIF": {"format": "gif", "codec": "gif"},
    "other colours": {"format": "matroska", "colorspace": "bt709", "color_range": "pc"},
}


@pytest.mark.parametrize("name", FILES)
def test_chosen_frames_are_those_that_decoding_from_the_start_gives(tmp_path, qwen2, name):
    data = encode(FRAMES, **FILES[name])
    asked = [{}, {"nframes": 2}, {"nframes": 8}, {"start": 1.1, "end": 2.5}, {"start": 3.5}]
    videos = loaded(write(tmp_path, qwen2, [chat(video={"bytes": data} | each) for each in asked]))
    whole = from_the_start(data)
    wanted = [whole, whole[::20], whole[::5], whole[11:25], whole[35:]]
    for [video], frames, fps in zip(videos, wanted, [10, 0.5, 2, 10, 10], strict=True):
        assert np.array_equal(video.frames, frames) and video.fps == pytest.approx(fps)


@pytest.mark.parametrize(
    ("turn", "upright"),
    [
        ({"degrees": 90}, lambda frames: np.rot90(frames, 1, (1, 2))),
        ({"degrees": -90}, lambda frames: np.rot90(frames, -1, (1, 2))),
        ({"degrees": 180}, lambda frames: frames[:, ::-1, ::-1]),
        ({"degrees": 0, "hflip": True}, lambda frames: frames[:, :, ::-1]),
    ],
)
def test_a_video_is_turned_as_a_player_turns_it(tmp_path, qwen2, turn, upright):
    data = encode(FRAMES[:4], turn=turn)
    [[video]] = loaded(write(tmp_path, qwen2, [chat(video=data)]))
    assert np.array_equal(video.frames, upright(from_the_start(data)))


def test_frames_that_an_edit_list_hides_are_not_used(tmp_path, qwen2):
    data = encode(FRAMES, ticks=list(range(-5, 35)))
    [[video]] = loaded(write(tmp_path, qwen2, [chat(video=data)]))
    assert numbers_of(video.frames) == numbers_of(from_the_start(data)) == list(range(5, 40))


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_at_a_variable_rate_each_time_has_the_frame_that_is_then_on_show(tmp_path, qwen2, format):
    ticks = [*range(30), *range(30, 120, 10), 119]  # 3 seconds at 10 frames, then 9 at one
    [[video]] = loaded(write(tmp_path, qwen2, [chat(video=encode(FRAMES, format, ticks=ticks, bf="0"))]))
    shown_at = np.array(ticks)[numbers_of(video.frames)] / 10
    assert video.fps == pytest.approx(40 / 12)
    assert np.abs(shown_at - np.arange(40) / video.fps).max() < 1 and numbers_of(video.frames)[20] == 33


def spoilt(data):
    middle = len(data) // 3
    return data[:middle] + bytes(200) + data[middle + 200 :]


BAD = {
    "no index": (lambda: encode(FRAMES)[:-500], "is damaged"),
    "an MP4 cut short": (
        lambda: encode(FRAMES, mux={"movflags": "frag_keyframe+empty_moov"})[:-900],
        "cut short",
    ),
    "a WebM cut short": (lambda: (data := encode(FRAMES, "webm", "libvpx"))[: len(data) // 2], "cut short"),
    "an AVI cut short": (lambda: (data := encode(FRAMES, "avi", "mpeg4"))[: len(data) * 3 // 4], "cut short"),
    "spoilt frames": (lambda: spoilt(encode(FRAMES)), "is damaged"),
    "a picture": (lambda: encoded(noise(16, 16)), "none of the formats"),
    "text": (lambda: b"<html>Not found</html>", "none of the formats"),
    "too long": (lambda: encode(FRAMES[:2], "matroska", ticks=[0, 300_000]), "limit of 6 hours"),
    "another codec": (lambda: encode(FRAMES[:2], "avi", "rawvideo"), "codec that is not read"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_a_bad_record_with_its_place(tmp_path, qwen2, name):
    make, message = BAD[name]
    (tmp_path / "bad.mp4").write_bytes(make())
    with pytest.raises(InputError, match=rf"Record 2: video 1 \('bad.mp4'\).*{message}"):
        write(tmp_path / "out", qwen2, [chat("Hello"), chat(video="bad.mp4")], picture_root=tmp_path)


def test_files_and_clips_past_the_limits_are_refused(tmp_path, qwen2, monkeypatch):
    with open(tmp_path / "huge.mp4", "wb") as file:
        file.truncate(VideoKind.max_bytes + 1)
    with pytest.raises(InputError, match="over the limit of 2048 MiB"):
        write(tmp_path / "a", qwen2, [chat(video="huge.mp4")], picture_root=tmp_path)
    with pytest.raises(InputError, match="more than the limit of 268,435,456 pixels"):
        write(
            tmp_path / "b",
            qwen2,
            [chat(video=encode(FRAMES))],
            video_settings={"min_pixels": 1 << 23, "max_pixels": 1 << 24},
        )
    monkeypatch.setattr(track, "MAX_FRAME_PIXELS", 1000)
    with pytest.raises(InputError, match="is 96 by 64, more than the limit"):
        write(tmp_path / "c", qwen2, [chat(video=encode(FRAMES[:3]))])


@pytest.mark.parametrize("name", ["list.m3u8", "list.ffconcat", "list.mp4"])
def test_a_playlist_opens_nothing(tmp_path, qwen2, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "real.ts").write_bytes(encode(FRAMES, "mpegts"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        for target in ("real.ts", f"http://127.0.0.1:{server.getsockname()[1]}/real.ts"):
            for text in (
                f"#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{target}\n#EXT-X-ENDLIST\n",
                f"ffconcat version 1.0\nfile {target}\n",
            ):
                (tmp_path / name).write_text(text)
                with pytest.raises(InputError, match="none of the formats"):
                    write(tmp_path / "out", qwen2, [chat(video=name)])
        with pytest.raises(InputError, match="is no file"):
            write(tmp_path / "out", qwen2, [chat(video="concat:real.ts|real.ts")])
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
