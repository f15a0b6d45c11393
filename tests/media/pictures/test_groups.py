"""Pictures in pairs, groups and rollouts give what each sequence gives alone, and are encoded once."""

import dataclasses
import io

import numpy as np
import pytest
import torch
from PIL import Image

from streampack import (
    MicroBatchSpec,
    PackedDataset,
    PackedLoader,
    ShardWriter,
    model_logprobs,
    pack_batch,
    restore_order,
)
from streampack.cli.main import main
from streampack.errors import ConfigError, InputError
from tests.media.pictures.models import take_gradients, tiny_vlm
from tests.media.pictures.processors import encoded, marker, noise, tiny_processor
from tests.media.sounds import files as sounds
from tests.media.videos.files import checkpoint, encode, frames_of
from tests.media.videos.files import write as write_videos
from tests.support import make_config
from tests.write.support import say

# The first two have the same placeholders.
FILES = [encoded(noise(20, 30)), encoded(noise(20, 30, 1)), encoded(noise(40, 12, 2))]
IMAGE, QUESTION = {"type": "image"}, {"type": "text", "text": "Which?"}
# Each prompt's pictures, and its answers. Those that sort last come first.
GROUPS = [
    ([0], ["Red one", "Blue"]),
    ([1], ["Red one", "Blue"]),
    ([], ["Yes", "No"]),
    ([2, 0], ["Zb", "Za", "A"]),
]
SPEC = MicroBatchSpec(max_tokens_per_mb=512)
FAMILIES = ["qwen2_vl", "llava", "idefics3", "gemma3"]


def prompt_of(pictures):
    return [say("user", [IMAGE] * len(pictures) + [QUESTION])]


def write(folder, family, records=None, **options):
    records = records or [
        {"prompt": prompt_of(pictures), "completions": answers, "images": [FILES[at] for at in pictures]}
        for pictures, answers in GROUPS
    ]
    with ShardWriter(str(folder), processor=tiny_processor(family), **options) as writer:
        for number, record in enumerate(records):
            writer.write(record | {"__key__": str(number)})
    return folder


def images_of(pictures):
    return [Image.open(io.BytesIO(FILES[at])) for at in pictures]


def alone(family, pictures, answer, question="Which?"):
    """The processor's inputs for one sequence."""
    start = f"user: {marker(family) * len(pictures)}"
    text = f"{start}{question}<end>assistant: {answer}<end>" if question else start + answer
    images = [images_of(pictures)] if pictures else None
    return dict(tiny_processor(family)(text=[text], images=images, return_tensors="pt"))


def logprobs_of(model, inputs, count):
    """Those of the last tokens."""
    logits, ids = model(**inputs).logits[0, -count - 1 : -1], inputs["input_ids"][0, -count:]
    return logits.log_softmax(-1).gather(1, ids[:, None])[:, 0]


def assert_as_alone(model, ours, theirs):
    """Both are the log-probs of the same sequences."""
    results = []
    for logprobs in (ours, theirs):
        (torch.cat(logprobs) * torch.linspace(-1, 1, sum(map(len, logprobs)))).sum().backward()
        results.append(([each.detach() for each in logprobs], take_gradients(model)))
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "shares"), [*((each, True) for each in FAMILIES), ("qwen2_vl", False)])
def test_a_groups_sequences_give_what_they_give_alone(tmp_path, family, shares):
    model = tiny_vlm(family)
    config = make_config(write(tmp_path, family), 512, packing={"share_prefix": shares})
    [batch] = PackedLoader(config, model=model)
    assert (batch.is_tree, batch.num_pictures) == (shares, 4 if shares else 10)
    # As under DDP, the pass of the group without pictures gets a blank one.
    batch.context.form = dataclasses.replace(batch.input_form, needs_blank_media=True)
    ours, theirs = [], []
    for micro in batch.micro_batches(MicroBatchSpec(n_mbs=4)):
        pictures, answers = GROUPS[int(micro.keys[0])]
        for logprobs, answer in zip(model_logprobs(model, micro).unbind(), answers, strict=True):
            ours.append(logprobs[-len(answer) - 1 :])
            theirs.append(logprobs_of(model, alone(family, pictures, answer), len(answer) + 1))
    assert_as_alone(model, ours, theirs)


def test_every_form_of_a_pair_gives_the_same_sample(tmp_path):
    sides = {name: [say("assistant", text)] for name, text in (("chosen", "Red"), ("rejected", "Blue"))}
    inline = [say("user", [IMAGE | {"image": FILES[0]}, QUESTION])]
    records = [
        {"prompt": prompt_of([0]), "images": FILES[:1]} | sides,
        {"prompt": inline} | sides,
        {name: prompt_of([0]) + side for name, side in sides.items()} | {"image": FILES[0]},
        {name: inline + side for name, side in sides.items()},
        {"prompt": "<image>Which?", "chosen": "Red", "rejected": ["Blue", "Blue"], "image": FILES[0]},
        {"prompt": inline, "completions": ["Red", "Blue"]},
    ]
    [batch] = PackedLoader(make_config(write(tmp_path, "llava", records, side="both"), 512))
    expected = [alone("llava", [0], answer) for answer in ("Red", "Blue")] * len(records)
    assert [each.tolist() for each in batch.by_sample(batch.input_ids).unbind()] == [
        each["input_ids"][0].tolist() for each in expected
    ]
    pixels = torch.cat([each["pixel_values"] for each in expected])
    torch.testing.assert_close(batch.model_inputs(labels=False)["pixel_values"], pixels)
    assert sum(file.read_bytes().count(FILES[0]) for file in tmp_path.glob("*.tar")) == len(records)


def test_answers_after_different_pictures_are_refused(tmp_path):
    def side(file, answer, before=()):
        return [*before, say("user", [IMAGE | {"image": file}, QUESTION]), say("assistant", answer)]

    def later(answer):
        return side(FILES[0], "Red", [say("user", "Hello"), say("assistant", answer)])

    for chosen, rejected in [(side(FILES[0], "Red"), side(FILES[1], "Blue")), (later("Hi"), later("Ho"))]:
        with pytest.raises(InputError, match="its answers do not follow the same media"):
            write(tmp_path, "llava", [{"chosen": chosen, "rejected": rejected}], side="both")


def test_answers_right_after_a_picture_each_get_their_own(tmp_path):
    """A branch repeats its prompt's last token, and here that is a placeholder."""
    record = {"chosen": "See <image>yes", "rejected": "See <image>no", "image": FILES[0]}
    model, folder = tiny_vlm("llava"), write(tmp_path, "llava", [record], side="both")
    results = []
    for shares in (True, False):
        [batch] = PackedLoader(make_config(folder, 64, packing={"share_prefix": shares}), model=model)
        assert (batch.num_pictures, batch.sequences.shared.max()) == (2, 4 * shares)
        results.append(model_logprobs(model, batch).values())
    torch.testing.assert_close(*results)


def test_a_group_of_token_ids_has_one_table_for_all_its_sequences(tmp_path):
    ids = [alone("llava", [0], answer)["input_ids"][0].tolist() for answer in ("Red", "Tan")]
    record = {
        "sequences": [{"input_ids": each, "loss_mask": [0] * (len(each) - 4) + [1] * 4} for each in ids]
    }
    record |= {"pictures": [[6, 15, 20, 30]]}
    folder = write(tmp_path, "llava", [record | {"picture.0.png": file} for file in FILES[:2]])
    pixels = [
        batch.model_inputs(labels=False)["pixel_values"] for batch in PackedDataset(make_config(folder, 80))
    ]
    assert [len(each) for each in pixels] == [2, 2] and len(torch.cat(pixels).unique(dim=0)) == 2
    record["sequences"][1]["input_ids"][0] += 1
    with pytest.raises(InputError, match="must lie in the start that all its sequences share"):
        write(tmp_path / "bad", "llava", [record | {"picture.0.png": FILES[0]}])


def test_a_cap_counts_the_pictures_that_are_encoded(tmp_path):
    folder, model = write(tmp_path, "llava"), tiny_vlm("llava")

    def counts(**packing):
        config = make_config(folder, 512, packing={"max_images_per_bin": 2} | packing)
        return sorted(batch.num_pictures for batch in PackedLoader(config, model=model))

    assert counts(share_prefix=True) == [2, 2]
    with pytest.raises(ConfigError, match=r"has 6 pictures, but packing\.max_images_per_bin is 2"):
        counts()
    with pytest.raises(ConfigError, match="a group is never split"):
        counts(overlong="split")
    assert counts(overlong="truncate") == [2, 2]


def test_a_transform_must_treat_a_shared_picture_alike(tmp_path):
    def brighten(sample):
        level = len(sample["input_ids"])
        return sample | {"pictures": [each.point(lambda _: level) for each in sample["pictures"]]}

    def flip(sample):
        return sample | {"pictures": [each.rotate(180) for each in sample["pictures"]]}

    folder, model = write(tmp_path, "llava"), tiny_vlm("llava")
    shared = make_config(folder, 512, packing={"share_prefix": True})
    [batch] = PackedLoader(make_config(folder, 512), transform=brighten)
    assert len(batch.model_inputs(labels=False)["pixel_values"].unique(dim=0)) > 2
    assert [each.num_pictures for each in PackedLoader(shared, model=model, transform=flip)] == [4]
    with pytest.raises(InputError, match="different versions of picture 0"):
        list(PackedLoader(shared, model=model, transform=brighten))


def test_inspect_shows_the_picture_before_each_answer(tmp_path, capsys):
    record = {"prompt": "<image>Which?", "completions": ["Red", "Blue"], "image": FILES[0]}
    with pytest.raises(SystemExit):
        main(["inspect", str(write(tmp_path, "llava", [record])), "--show", "2"])
    assert capsys.readouterr().out.count("<picture 1: 30 x 20") == 2


# Two prompts differ only in their picture, and two answers part right after one.
ROLLOUTS = [
    *((pictures, answer, "Which?") for pictures, answers in GROUPS for answer in answers),
    *(([2], answer, "") for answer in ("up", "down")),
]


def rollouts_of(family, form):
    sequences = [alone(family, *each) for each in ROLLOUTS]
    ids = [each["input_ids"][0] for each in sequences]
    rollouts = {"input_ids": torch.nested.nested_tensor(ids, layout=torch.jagged)}
    media = [{name: each[name] for name in each if "pixel" in name or "grid" in name} for each in sequences]
    if form == "verl":
        planes = [torch.zeros(4, len(each)) for each in ids]
        rollouts |= {"multi_modal_inputs": np.array(media), "position_ids": planes}
    elif form == "images":
        rollouts["images"] = [images_of(pictures) for pictures, _, _ in ROLLOUTS]
    elif form == "data":
        rollouts["multi_modal_data"] = [{"image": images_of(pictures)} for pictures, _, _ in ROLLOUTS]
    else:
        rollouts |= {name: torch.cat([each[name] for each in media if each]) for name in media[0]}
    return rollouts, sequences


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "form"),
    [
        *((each, "verl") for each in FAMILIES),
        ("qwen2_vl", "images"),
        ("qwen2_vl", "joined"),
        ("llava", "data"),
    ],
)
def test_rollouts_share_a_picture_only_where_it_is_the_same(family, form):
    model, (rollouts, sequences) = tiny_vlm(family), rollouts_of(family, form)
    processor = tiny_processor(family) if form in ("images", "data") else None
    [micro], indices = pack_batch(rollouts, SPEC, share_prefix=True, model=model, processor=processor)
    # Three are distinct at the start of a prompt, and one is second. LLaVA's last two cannot share theirs.
    assert micro.is_tree and (family == "idefics3" or micro.num_pictures == 4 + 2 * (family == "llava"))
    ours = [each[-2:] for each in restore_order([model_logprobs(model, micro)], indices).unbind()]
    assert_as_alone(model, ours, [logprobs_of(model, each, 2) for each in sequences])


@pytest.mark.slow
def test_under_ddp_a_pass_of_text_rollouts_runs_the_encoder_too(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = torch.nn.parallel.DistributedDataParallel(tiny_vlm("qwen2_vl"))
        rollouts, sequences = rollouts_of("qwen2_vl", "verl")
        rollouts["uid"] = [str(pictures) for pictures, _, _ in ROLLOUTS]
        micros, indices = pack_batch(rollouts, MicroBatchSpec(n_mbs=5), share_prefix=True, model=model)
        assert sorted(micro.num_pictures for micro in micros) == [0, 1, 1, 1, 2]
        outputs = []
        for micro in micros:  # DDP stops at the pass after one that left weights unused
            outputs.append(model_logprobs(model, micro))
            outputs[-1].values().sum().backward()
        ours = [each[-2:] for each in restore_order(outputs, indices).unbind()]
        torch.testing.assert_close(
            ours, [logprobs_of(model.module, each, 2) for each in sequences], atol=1e-4, rtol=0
        )
    finally:
        torch.distributed.destroy_process_group()


def test_rollouts_whose_media_cannot_be_delivered_are_refused():
    model, inputs = tiny_vlm("llava"), alone("llava", [0], "Red")
    ids, pixels = inputs["input_ids"][0], inputs["pixel_values"]
    good = {"input_ids": ids, "multi_modal_inputs": {"pixel_values": pixels}}
    for other, message in [
        ({"input_ids": ids}, "in rollout 1, the pictures fill 0 placeholders, but input_ids has 9"),
        (good | {"input_ids": ids[:10]}, "fill 9 placeholders, but input_ids has 4"),
        ({"input_ids": ids, "images": images_of([0])}, "Pass the model's processor as processor="),
        (good | {"pixel_values_videos": pixels}, "would not get their 'pixel_values_videos'"),
    ]:
        with pytest.raises(InputError, match=message):
            pack_batch([good, other], SPEC, model=model)


@pytest.mark.slow
def test_a_pair_shares_a_video_as_it_does_a_picture(tmp_path):
    clips = [encode(frames_of(count, 16, 24)) for count in (4, 6)]
    records = [
        {"prompt": "<video>and<image>?", "chosen": "Up", "rejected": "Down", "video": clip, "image": FILES[0]}
        for clip in clips
    ]
    folder = write_videos(tmp_path / "shards", checkpoint(tmp_path), records, side="both")
    model, results = tiny_vlm("qwen2_vl"), []
    for shares in (True, False):
        config = make_config(folder, 512, packing={"share_prefix": shares}, data={"shuffle": False})
        [batch] = PackedLoader(config, model=model)
        assert len(batch.model_inputs(labels=False)["video_grid_thw"]) == (2 if shares else 4)
        results.append(model_logprobs(model, batch).values())
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_pair_shares_a_sound_too(tmp_path):
    pair = {"prompt": "<audio>Which?", "chosen": "Up", "rejected": "Down"}
    records = [pair | {"audio": sounds.saved(sounds.sweep(0.5)[::step])} for step in (1, -1)]
    folder = write_videos(tmp_path, sounds.processor(), records, side="both")
    model, results = sounds.tiny_model("qwen2_audio"), []
    for shares in (True, False):
        config = make_config(folder, 512, packing={"share_prefix": shares}, data={"shuffle": False})
        [batch] = PackedLoader(config, model=model)
        assert len(batch.model_inputs(labels=False)["input_features"]) == (2 if shares else 4)
        results.append(model_logprobs(model, batch).values())
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)
