"""Video beside pictures and text, through every kind of loader."""

import dataclasses
import threading

import pytest
import torch
from torch.utils.data import DataLoader

from streampack import PackedDataset, PackedLoader, load_config
from streampack.errors import ConfigError, InputError
from streampack.media.videos.kind import VideoKind
from streampack.report.page import render_page
from streampack.report.report import make_report
from streampack.report.target import open_target
from tests.media.pictures.models import take_gradients, tiny_vlm, token_id
from tests.media.pictures.processors import encoded, noise
from tests.media.videos.files import chat, encode, frames_of, loaded, write
from tests.support import assert_resumes, keys_of, make_config, snapshot

VIDEO = token_id("<|video_pad|>")
PIXELS = "pixel_values_videos"


@pytest.fixture(scope="module")
def sources(tmp_path_factory, qwen3):
    """Short clips lie in their samples, and the long one beside them."""
    folder, short, long = tmp_path_factory.mktemp("blend"), encode(frames_of(9)), encode(frames_of(40), fps=2)
    records = {
        "videos": [chat(video=short), chat("<video> <video>", videos=[short, short])]
        + [chat(video=long, video_start=start, video_end=start + 2) for start in range(4)],
        "pictures": [chat("<image>", image=encoded(noise(8, 16, seed))) for seed in range(4)],
        "text": [chat("Hello" * count) for count in range(1, 5)],
    }
    for name, chats in records.items():
        write(folder / name, qwen3, [each | {"__key__": f"{name}{at}"} for at, each in enumerate(chats)])
    return [{"name": name, "path": str(folder / name)} for name in records]


def delivered(batches):
    inputs = [(snapshot(batch), batch.model_inputs()) for batch in list(batches)]
    names = PIXELS, "pixel_values", "position_ids"
    return [(plain, [each[name].tolist() for name in names if name in each]) for plain, each in inputs]


@pytest.mark.slow
def test_workers_datasets_and_data_workers_give_the_same_batches_and_they_resume(sources, start):
    config = make_config(sources, 160)
    worker, expected = start(config), delivered(PackedLoader(config))
    assert sum(len(plain[0]) for plain, _ in expected) == 14
    assert delivered(PackedLoader(load_config(config, ["loader.num_workers=1"]))) == expected
    assert delivered(DataLoader(PackedDataset(config), batch_size=None, num_workers=1)) == expected
    assert_resumes(lambda: PackedLoader(config), steps=2)
    with PackedLoader(config | {"service": {"urls": [worker.ready().url]}}) as loader:
        assert delivered(loader) == expected


def test_a_pass_without_a_clip_runs_the_tower_as_often_and_changes_no_gradient(sources):
    model, config, calls = (
        tiny_vlm("qwen3_vl"),
        make_config(sources, 160, packing={"max_sequences_per_bin": 1}),
        [],
    )
    model.model.visual.register_forward_hook(lambda *_: calls.append(1))
    among_ranks = list(PackedLoader(config, model=model, rank=0, world_size=2))
    assert {bool((batch.input_ids == VIDEO).any()) for batch in among_ranks} == {False, True}
    for batch in among_ranks:
        calls.clear()
        model(**batch.model_inputs()).loss.backward()
        assert len(calls) == 2
        with_blanks = take_gradients(model)
        batch.context.form = dataclasses.replace(batch.input_form, needs_blank_media=False)
        model(**batch.model_inputs()).loss.backward()
        torch.testing.assert_close(with_blanks, take_gradients(model), atol=3e-5, rtol=1e-4)


def test_no_cut_goes_through_a_clip_or_its_timestamps(sources):
    config = make_config(sources[:1], 48, packing={"overlong": "split", "max_sequences_per_bin": 1})
    counts = [int((batch.model_inputs()["input_ids"] == VIDEO).sum()) for batch in PackedLoader(config)]
    assert sorted(filter(None, counts)) == [12] * 7
    with pytest.raises(ConfigError, match="has a video of 42 tokens, but the width is 40"):
        PackedLoader(make_config(sources[:1], 40, packing={"overlong": "truncate"}))


def test_a_pack_holds_no_more_clips_than_the_cap(sources):
    loader = PackedLoader(make_config(sources[:1], 1024, packing={"max_clips_per_bin": 3}))
    assert sorted(len(batch.model_inputs()["video_grid_thw"]) for batch in loader) == [1, 3, 3]


def test_sources_must_agree_on_their_video_settings(tmp_path, sources, qwen3):
    other = write(tmp_path, qwen3, [chat(video=encode(frames_of(9)))], video_settings={"fps": 1})
    with pytest.raises(ConfigError, match=r"for videos, fps is 2(\.0)? in one and 1\.0 in the other"):
        PackedLoader(make_config([sources[1], sources[0], other], 160))


def test_a_transform_may_change_frames_but_not_their_size(sources):
    def changed(change):
        def transform(sample):
            return sample | {
                "videos": [each._replace(frames=change(each.frames)) for each in sample["videos"]]
            }

        return PackedLoader(make_config(sources[:1], 160), transform=transform).peek().model_inputs()[PIXELS]

    assert len(changed(lambda frames: frames * 0).unique()) <= 3
    with pytest.raises(InputError, match=r"video 0 has not the frames.*keep its size"):
        changed(lambda frames: frames[:2])


@pytest.mark.parametrize("stuck", [1, 2])
def test_a_stuck_decoder_is_replaced_once_and_then_named(tmp_path, qwen3, monkeypatch, stuck):
    folder, release, calls = write(tmp_path, qwen3, [chat(video=encode(frames_of(4)))]), threading.Event(), []
    video = loaded(folder)[0][0]

    def hang(self, payload, size):
        calls.append(size)
        return video if len(calls) > stuck else release.wait()

    monkeypatch.setattr(VideoKind, "decode", hang)
    loader = PackedLoader(make_config(folder, 160, loader={"worker_timeout": 0.3}))
    try:
        if stuck == 1:
            assert keys_of(loader) == ["000"]
        else:
            with pytest.raises(InputError, match="Sample '000': video 0 kept two decoders stuck"):
                keys_of(loader)
    finally:
        release.set()


def test_a_report_counts_videos_and_shows_their_frames(sources):
    report = make_report(open_target(make_config(sources[:1], 160)), show=6)
    totals, page = report.as_json()["dataset"]["videos"], render_page(report)
    assert (totals["videos"], totals["family"]) == (7, "qwen3_vl")
    assert "video 1: 4 frames of 24 x 16, 42 tokens" in page and page.count("data:image/jpeg") == 7
