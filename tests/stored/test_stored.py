"""What users stored must go on opening. Never change a file under `v1`: release 2e5ffc0 wrote them."""

import base64
import json
from pathlib import Path

import pytest
import torch.distributed.checkpoint as checkpoint

from streampack import PackedLoader
from streampack.base.container import Container
from streampack.batch.compact import WIRE_FORMAT, decode_batches
from streampack.formats.verify import verify
from streampack.storage.files import Storage
from tests.service.workers import Worker
from tests.stored.cases import CONFIGS, RELEASE, STEPS_AFTER, STEPS_BEFORE, open_case, stored, take, train
from tests.stored.record import write_own_shards
from tests.stored.surface import list_surface
from tests.support import make_config

pytestmark = pytest.mark.filterwarnings("ignore:Shards in .* earlier release")


def test_a_stored_state_resumes_a_stored_dataset_to_the_same_batches():
    def describe(batch):
        samples = batch.samples()
        tensors = batch.input_ids, batch.labels, batch.fields["advantage"], samples["reward"]
        return [batch.keys, *(tensor.tolist() for tensor in tensors), list(samples["txt"])]

    loader = PackedLoader(make_config("data", 8, packing={"overlong": "split"}))
    loader.load_state_dict(stored("expected")["state"])
    assert [describe(batch) for _ in range(2) for batch in loader] == stored("expected")["batches"]


@pytest.mark.parametrize("name", ["data", "plain", "compressed", "foreign"])
def test_stored_shards_pass_verification(name):
    findings = list(verify(name, Storage()))
    assert sum(found.samples for found in findings) and not any(found.problems for found in findings)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_gives_the_stored_batches_and_the_stored_state(name):
    with open_case(name) as loader:
        assert take(loader, STEPS_BEFORE) == stored(name)["before"]
        expected = stored(name)["state"]
        if (
            name == "foreign"
        ):  # `data.fields` could name another of its arrays, so the state says that it does not
            expected["version"] = 2
            expected["data"]["fingerprint"] += ' {"fields": "unset"}'
        assert loader.state_dict() == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_a_stored_state_resumes_to_the_stored_batches(name):
    with open_case(name) as loader:
        loader.load_state_dict(stored(name)["state"])
        assert take(loader, STEPS_AFTER) == stored(name)["after"]


def test_a_stored_segment_table_is_found_and_not_made_again():
    (table,) = Path("tables").iterdir()
    written = table.stat().st_mtime_ns
    assert len(open_case("table")) > 30_000
    assert list(Path("tables").iterdir()) == [table] and table.stat().st_mtime_ns == written


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_restores_the_loader():
    with open_case("blend") as loader:
        checkpoint.load({"loader": loader}, checkpoint_id="distributed")
        assert take(loader, STEPS_AFTER) == stored("blend")["after"]


def test_a_trainer_goes_on_from_a_stored_checkpoint(tmp_path):
    pytest.importorskip("transformers")
    with open_case("plain") as loader:
        assert train(loader, tmp_path / "run", 4, "trainer") == stored("trainer")


def contents(answer):
    """Its bytes. But the release laid out the files of a sample's pieces in an order that varied by CPU."""
    if not answer.startswith(WIRE_FORMAT.magic):
        return answer
    stored, batches = Container.from_buffer(WIRE_FORMAT, answer), decode_batches(answer)
    files = {name: [batches.file(name, at) for at in range(len(batches.lengths))] for name in batches.files}
    columns = [(name, stored.get(name, None, None)) for name in stored.names]
    plain = [
        (name, each.dtype, each.shape, name.startswith("spans:") or each.tobytes()) for name, each in columns
    ]
    return len(answer), stored.meta, plain, files


@pytest.mark.slow
def test_a_data_worker_answers_a_released_trainer_with_the_same_bytes(tmp_path):
    worker = Worker(tmp_path / "worker", CONFIGS["blend"])
    try:
        worker.ready()
        for exchange in stored("requests"):
            status, answer = worker.ask(exchange["path"], exchange["request"].encode())
            assert status == 200
            assert contents(answer) == contents(base64.b64decode(exchange["answer"])), exchange["path"]
    finally:
        worker.kill()


def test_the_same_records_are_still_written_as_the_same_bytes(tmp_path):
    write_own_shards(tmp_path / "new")
    new, old = (
        {path.name: path.read_bytes() for path in root.glob("plain/*")}
        for root in (tmp_path / "new", RELEASE)
    )
    ours, released = (json.loads(files.pop("manifest.json")) for files in (new, old))
    assert {name: data for name, data in new.items() if not name.endswith(".columns")} == old
    del ours["checksum"], released["checksum"], ours["info"]["contents"]
    assert all(shard.pop("sidecar") for shard in ours["shards"]) and ours == released


def test_no_public_name_argument_flag_or_config_key_has_gone(tmp_path):
    pytest.importorskip("lightning")
    released = (RELEASE / "surface.txt").read_text().splitlines()
    assert sorted(set(released) - set(list_surface(tmp_path / "shards"))) == [
        "config storage.retries=4"  # unset, it now gives way to storage.give_up_after
    ]
