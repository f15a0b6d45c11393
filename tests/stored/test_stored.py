"""What users stored must go on opening. Never change a file under `v1`: release 2e5ffc0 wrote them."""

import itertools
import json
from collections import Counter
from pathlib import Path

import pytest
import torch.distributed.checkpoint as checkpoint

from streampack import PackedLoader, ShardWriter
from streampack.formats.verify import verify
from streampack.storage.files import Storage
from tests.stored.cases import RELEASE, STEPS_AFTER, open_case, stored, take, train
from tests.stored.record import write_own_shards
from tests.stored.surface import list_surface
from tests.support import make_config

pytestmark = pytest.mark.filterwarnings("ignore:The data is read as saved states know it")


def test_a_stored_state_resumes_a_stored_dataset_with_the_same_samples():
    def samples_in(keys, ids, labels, advantages, rewards, texts):
        """The values of each sequence, and those of each slot that is not padding."""
        slots = [each for row in zip(ids, labels, advantages, strict=True) for each in zip(*row, strict=True)]
        return [*zip(keys, rewards, texts, strict=True), *(slot for slot in slots if slot[0])]

    def describe(batch):
        samples = batch.samples()
        tensors = batch.input_ids, batch.labels, batch.fields["advantage"], samples["reward"]
        return [batch.keys, *(tensor.tolist() for tensor in tensors), list(samples["txt"])]

    loader = PackedLoader(make_config("data", 8, packing={"overlong": "split"}))
    loader.load_state_dict(stored("expected")["state"])
    ours, released = [describe(batch) for _ in range(2) for batch in loader], stored("expected")["batches"]
    counts = [Counter(each for batch in side for each in samples_in(*batch)) for side in (ours, released)]
    assert counts[0] == counts[1] and counts[0]


@pytest.mark.parametrize("name", ["data", "plain", "compressed", "foreign"])
def test_stored_shards_pass_verification(name):
    findings = list(verify(name, Storage()))
    assert sum(found.samples for found in findings) and not any(found.problems for found in findings)


def resumed(name):
    """The batches that follow a stored state. `test_resume` shows that they hold its unread samples."""
    with open_case(name) as loader:
        loader.load_state_dict(stored(name)["state"])
        return take(loader, STEPS_AFTER)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_restores_the_loader():
    with open_case("blend") as loader, open_case("blend") as fresh:
        checkpoint.load({"loader": loader}, checkpoint_id="distributed")
        assert take(loader, STEPS_AFTER) == resumed("blend") != take(fresh, STEPS_AFTER)


def test_a_trainer_goes_on_from_a_stored_checkpoint(tmp_path):
    pytest.importorskip("transformers")
    with open_case("plain") as loader, open_case("plain") as plain:
        plain.load_state_dict(json.loads(Path("trainer/streampack_state.json").read_text()))
        micro_batches = [micro for batch in itertools.islice(plain, 2) for micro in batch.micro_batches()]
        expected = [json.dumps(micro.model_inputs()["input_ids"].tolist()) for micro in micro_batches]
        assert train(loader, tmp_path / "run", 4, "trainer")[-len(expected) :] == expected


def test_the_same_records_are_still_written_as_the_same_bytes(tmp_path):
    write_own_shards(tmp_path / "new")
    new, old = (
        {path.name: path.read_bytes() for path in root.glob("plain/*")}
        for root in (tmp_path / "new", RELEASE)
    )
    tars = [{name: data for name, data in files.items() if name.endswith(".tar")} for files in (new, old)]
    assert tars[0] == tars[1] and len(tars[0]) == 2
    ours, released = (json.loads(files["manifest.json"])["shards"] for files in (new, old))
    for before in released:
        del before["index_digest"]  # indexes are written in a later version
    assert all(shard.items() >= before.items() for shard, before in zip(ours, released, strict=True))


def test_no_public_name_argument_flag_or_config_key_has_gone(tmp_path):
    pytest.importorskip("lightning")
    released = (RELEASE / "surface.txt").read_text().splitlines()
    assert sorted(set(released) - set(list_surface(tmp_path / "shards"))) == [  # their defaults differ
        "config data.open_shards=16",
        "config loader.balance='none'",
        "config mb_spec.packing_algorithm='ffd'",
        "config packing.packing_buffer_size=256",
        "config storage.retries=4",
        "streampack inspect --world-size=1",
        "streampack write --special-text='keep'",
        "streampack.ShardWriter(columns=None)",
        "streampack.ShardWriter(max_shard_bytes=268435456)",
        "streampack.ShardWriter(pad_values=None)",
        "streampack.ShardWriter(special_text='keep')",
        "streampack.ShardWriter(template_variables=None)",
        "streampack.pack_dataset(strategy='bfd')",
    ]
    with ShardWriter(tmp_path / "none", columns=None, pad_values=None, template_variables=None) as writer:
        writer.write({"input_ids": [1, 2]})
