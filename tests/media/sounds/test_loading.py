"""Sound beside text, pictures and video, through every kind of loader."""

import dataclasses

import numpy as np
import pytest
import torch

from streampack import PackedLoader, load_config, model_loss
from streampack.base.arrays import make_table
from streampack.errors import ConfigError, InputError
from streampack.loader.feed.feed import open_planner
from streampack.plan.packs import PIECE
from streampack.report.page import render_page
from streampack.report.report import make_report
from streampack.report.target import open_target
from tests.media.pictures.models import take_gradients
from tests.media.pictures.processors import encoded, noise
from tests.media.sounds.files import SOUND, chat, processor, saved, sweep, tiny_model, write
from tests.media.videos.files import checkpoint, encode, frames_of
from tests.support import assert_resumes, make_config, snapshot

FEATURES = "input_features"


@pytest.fixture(scope="module")
def sounds(tmp_path_factory):
    clips = [saved(sweep(tenths / 10)) for tenths in range(2, 9)]
    records = [chat(audio=clip) for clip in clips[2:]] + [chat(question="<audio> <audio>", audios=clips[:2])]
    return write(tmp_path_factory.mktemp("sounds"), processor(), [*records, *[chat(question="Hello")] * 4])


def delivered(batches):
    inputs = [(snapshot(batch), batch.model_inputs()) for batch in list(batches)]
    names = FEATURES, "feature_attention_mask", "pixel_values", "pixel_values_videos"
    return [(plain, {name: each[name].tolist() for name in names if name in each}) for plain, each in inputs]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*different chat templates")
def test_all_kinds_blend_resume_go_through_a_data_worker_and_show_in_the_page(tmp_path, sounds, start):
    seeing, sources = checkpoint(tmp_path / "processor"), [sounds]
    for name, record in {
        "text": chat(question="Hello"),
        "pictures": chat(question="<image>", image=encoded(noise(8, 16))),
        "videos": chat(question="<video>", video=encode(frames_of(4))),
    }.items():
        sources.append(write(tmp_path / name, seeing, [record] * 3))
    config = make_config(sources, 160)
    worker, expected = start(config), delivered(PackedLoader(config))
    assert sum(len(plain[0]) for plain, _ in expected) == 19
    assert len({name for _, arrays in expected for name in arrays}) == 4
    assert delivered(PackedLoader(load_config(config, ["loader.num_workers=1"]))) == expected
    assert_resumes(lambda: PackedLoader(config), steps=2)
    with PackedLoader(config | {"service": {"urls": [worker.ready().url]}}) as loader:
        first, state = next(iter(loader)), loader.state_dict()
    with PackedLoader(config | {"service": {"urls": [worker.url]}}) as loader:
        loader.load_state_dict(state)
        assert delivered([first, *loader]) == expected
    report = make_report(open_target(config), show=19)
    totals, page = report.as_json()["dataset"], render_page(report)
    assert [totals[plural][plural] for plural in ("pictures", "videos", "sounds")] == [3, 3, 7]
    assert all(shown in page for shown in ("picture 1: 16 x 8", "video 1: 4 frames", "sound 2: 0.30 seconds"))
    assert page.count('<audio controls src="data:audio/flac') == 7 and "media-src data:" in page


def test_a_pass_without_a_sound_runs_the_encoder_too_and_changes_no_gradient(sounds):
    model, config, calls = tiny_model(), make_config(sounds, 160, packing={"max_sequences_per_bin": 1}), []
    model.model.audio_tower.register_forward_hook(lambda *_: calls.append(1))
    ranks = [PackedLoader(config, model=model, rank=rank, world_size=2) for rank in range(2)]
    batches = [batch for loader in ranks for batch in loader]
    assert {bool((batch.input_ids == SOUND).any()) for batch in batches} == {False, True}
    for batch in batches:
        calls.clear()
        model_loss(model, batch).backward()
        assert len(calls) == 1 and all(w.grad is not None for w in model.parameters() if w.requires_grad)
        with_blank = take_gradients(model)
        batch.context.form = dataclasses.replace(batch.input_form, needs_blank_media=False)
        model_loss(model, batch).backward()
        torch.testing.assert_close(with_blank, take_gradients(model), atol=3e-5, rtol=1e-4)


def test_no_cut_goes_through_a_sound_and_a_pack_keeps_to_the_cap(sounds):
    config = make_config(sounds, 24, packing={"overlong": "split", "max_sequences_per_bin": 1})
    counts = [int((batch.model_inputs()["input_ids"] == SOUND).sum()) for batch in PackedLoader(config)]
    assert sorted(filter(None, counts)) == [5, 7, 10, 12, 15, 17, 20]
    with pytest.raises(ConfigError, match="has a sound of 22 tokens, but the width is 20"):
        PackedLoader(make_config(sounds, 20, packing={"overlong": "truncate"}))
    loader = PackedLoader(make_config(sounds, 1024, packing={"max_clips_per_bin": 3}))
    assert sorted(len(batch.model_inputs()[FEATURES]) for batch in loader) == [1, 3, 3]


@pytest.mark.parametrize(
    ("family", "seconds", "costs"),
    [("qwen2_audio", [0.1, 1], [25, 25]), ("audioflamingo3", [0.1, 1, 1.1, 3], [25, 25, 50, 75])],
)
def test_a_sound_costs_its_whole_windows_in_the_plan_and_in_the_batch(tmp_path, family, seconds, costs):
    folder = write(tmp_path, processor(family), [chat(audio=saved(sweep(each))) for each in seconds])
    table = open_planner(config := load_config(make_config(folder, 512))).pieces
    pieces = make_table(
        PIECE, len(costs), sample=range(len(costs)), length=table.catalog.shards[0].lengths()[0]
    )
    assert table.media_of(pieces).costs.tolist() == costs
    assert sorted(PackedLoader(config).peek().media[0].table["cost"]) == costs


def test_a_transform_may_change_samples_but_not_their_placeholders(sounds):
    def changed(change):
        def transform(sample):
            return sample | {
                "sounds": [each._replace(samples=change(each.samples)) for each in sample["sounds"]]
            }

        return PackedLoader(make_config(sounds, 512), transform=transform).peek().model_inputs()[FEATURES]

    assert len(changed(np.zeros_like).unique()) == 1
    with pytest.raises(InputError, match=r"sound 0 fills 2 placeholders.*keep its size"):
        changed(lambda samples: samples[:1600])
