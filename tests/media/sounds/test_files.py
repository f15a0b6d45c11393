"""Files of every format: their samples, their ranges, their damage and their limits."""

import io
import struct

import numpy as np
import pytest

from streampack.media.kind import MediaError, Source
from streampack.media.processor import FamilyInfo, ProcessorInfo
from streampack.media.sounds.kind import SOUND_KIND
from tests.media.sounds.files import RATE, encoded, saved, sweep
from tests.media.videos.files import encode, frames_of

SETTINGS = {"sampling_rate": RATE, "hop_length": 160, "chunk_length": 8}
INFO = ProcessorInfo(
    others={"sounds": FamilyInfo(family="qwen2_audio", marker="?", placeholder_id=0, settings=SETTINGS)}
)
FORMATS = {
    "WAV": lambda samples, rate: saved(samples, rate),
    "WAV of floats": lambda samples, rate: saved(samples, rate, "WAV", "FLOAT"),
    "AIFF": lambda samples, rate: saved(samples, rate, "AIFF"),
    "FLAC": lambda samples, rate: saved(samples, rate, "FLAC"),
    "Vorbis": lambda samples, rate: saved(samples, rate, "OGG"),
    "Opus": lambda samples, rate: encoded(samples, rate, "ogg", "libopus"),
    "MP3": lambda samples, rate: encoded(samples, rate, "mp3", "libmp3lame"),
    "M4A": lambda samples, rate: encoded(samples, rate, "ipod", "aac"),
    "WebM": lambda samples, rate: encoded(samples, rate, "webm", "libopus"),
}


@pytest.fixture(scope="module", params=FORMATS)
def file(request):
    """Four seconds, whose channels differ and have the sweep as their mean."""
    return FORMATS[request.param](sweep(4, 24_000)[:, None] * np.float32([0.5, 1.5]), 24_000)


def store(data, **options):
    return SOUND_KIND.store(Source(data, options=options), INFO, set())[0]


def heard(data, **options):
    payload, header, _ = store(data, **options)
    assert SOUND_KIND.measure(payload) == header
    return SOUND_KIND.decode(payload, header.size).at_rate(RATE).samples


def assert_close(samples, expected, shift=0):
    """Within what a lossy codec changes, when moved by up to so many samples."""
    assert len(samples) == len(expected)
    errors = [np.abs(np.roll(samples, by) - expected)[200:-200].mean() for by in range(-shift, shift + 1)]
    assert min(errors) < 0.02


def test_every_format_gives_its_samples_and_takes_no_more_room(file):
    assert_close(heard(file), sweep(4))
    assert len(store(file).payload) <= len(file)


def test_a_range_has_exactly_its_samples(file):
    """WebM's times are whole milliseconds."""
    whole, shift = sweep(4), 16 if b"webm" in file[:64] else 0
    assert_close(heard(file, start=0.5, end=1), whole[8000:16000])
    assert_close(heard(file, start=2.75, duration=0.5), whole[44000:52000], shift)
    assert abs(len(heard(file, start=3.5, end=4.5)) - 8000) <= shift
    for wrong in ({"start": 5}, {"start": 60}, {"start": 3, "end": 6}, {"start": 2, "end": 1}):
        with pytest.raises(MediaError, match="has no range from"):
            store(file, **wrong)


def test_a_file_that_is_cut_short_is_refused(file):
    for size in (0, 11, 50, len(file) // 2 + 1, len(file) * 7 // 8):
        with pytest.raises(MediaError):
            store(file[:size])


def test_damage_gives_a_sound_or_a_media_error(file):
    rng = np.random.default_rng(0)
    for reach in (48, 48, 48, 400, 400, len(file)):
        damaged = np.frombuffer(file, np.uint8).copy()
        damaged[rng.integers(0, reach, 3)] = rng.integers(0, 256, 3)
        try:
            assert np.isfinite(heard(damaged.tobytes())).all()
        except MediaError as error:
            assert str(error).startswith(("is ", "has ", "lasts ", "changes "))


@pytest.mark.parametrize("name", ["WAV", "MP3", "M4A"])
def test_the_longest_sound_is_taken_and_a_longer_one_is_never_cut(name):
    assert len(heard(FORMATS[name](sweep(8, 8000), 8000))) == 8 * RATE
    longer = FORMATS[name](sweep(8.01, 8000), 8000)
    for options in ({}, {"end": 8.01}):
        with pytest.raises(MediaError, match=r"lasts over 8 seconds.*audio_start"):
            store(longer, **options)
    assert len(heard(longer, start=1, end=2)) == RATE


def test_files_that_state_no_length_are_read_to_their_end():
    samples = sweep(2)
    wav, flac = bytearray(saved(samples)), bytearray(saved(samples, format="FLAC"))
    wav[4:8] = wav[40:44] = b"\xff" * 4
    flac[22:26] = bytes(4)
    for data in (wav, flac, encoded(samples, RATE, "webm", "libopus", live="1")):
        assert_close(heard(bytes(data)), samples)
    tag = b"TAG".ljust(128, b"\0")
    for data in (
        encoded(samples, RATE, "mp3", "libmp3lame", write_xing="0") + tag,
        encoded(samples, RATE, "adts", "aac"),
    ):
        assert 0 < len(heard(data)) - len(samples) < 2400  # with the encoder's delay
        assert len(heard(data, start=0.5, end=1)) == RATE // 2


def test_samples_at_the_models_rate_are_kept_exactly_and_loud_ones_are_not_clipped():
    levels = np.random.default_rng(0).integers(-9000, 9000, RATE).astype(np.int16)
    assert (heard(saved(levels)) * 32768 == levels).all() and store(saved(levels)).header.extension == "flac"
    loud = 3 * sweep(1)
    assert (heard(saved(loud, subtype="FLOAT"), end=0.5) == loud[:8000]).all()


def test_a_videos_sound_track_is_read_and_its_absence_is_named():
    assert RATE <= len(heard(encode(frames_of(4), sound=1))) <= RATE + 2048  # with the encoder's delay
    with pytest.raises(MediaError, match="has no sound track"):
        store(encode(frames_of(4)))


def test_a_payload_has_the_stored_length_whichever_decoder_counted_it():
    payload = saved(sweep(1))
    for count in (RATE - 1000, RATE + 1000):
        assert len(SOUND_KIND.decode(payload, (count, RATE)).samples) == count
    with pytest.raises(MediaError, match="has 16,000 samples at 16,000 Hz, but was written with 8,000"):
        SOUND_KIND.decode(payload, (8000, RATE))


def test_what_is_no_usable_sound_is_named(tmp_path):
    (inner := tmp_path / "inner.mp3").write_bytes(FORMATS["MP3"](sweep(1), RATE))
    fast = io.BytesIO(saved(sweep(1)))
    fast.getbuffer()[24:28] = struct.pack("<I", 10**9)
    chained = FORMATS["Opus"](sweep(1), RATE) + FORMATS["Vorbis"](sweep(1), RATE)
    for data, message in [
        (f"ffconcat version 1.0\nfile '{inner}'\n".encode(), "in none of the formats"),
        (f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{inner}\n".encode(), "in none of the formats"),
        (saved(np.zeros(0)), "has no samples"),
        (saved(np.full(RATE, np.nan), subtype="FLOAT"), "has a sample of nan"),
        (saved(sweep(1) * 32768, subtype="FLOAT"), "between -1 and 1"),
        (fast.getvalue(), "the limits are 64 channels and 1,000 to 384,000 Hz"),
        (chained, "several Ogg streams"),
    ]:
        with pytest.raises(MediaError, match=message):
            store(data)
