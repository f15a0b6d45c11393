"""A raw source's state resumes without its cache only while the same records give the same shards.

The digests are those of the shards that release 673acb3 prepared. Never change them.
"""

import hashlib
import json

import pytest

from streampack import PackedLoader
from tests.support import keys_of, make_config


def chat(number):
    turns = [("user", f"Say {number}."), ("assistant", "so " * (number % 17))] * (1 + number % 2)
    return {"messages": [{"role": role, "content": text + "."} for role, text in turns], "id": number}


RECORDS = {
    "texts": lambda number: {"text": f"{number} " * (1 + number % 23)},
    "chats": chat,
    "pairs": lambda number: {"prompt": f"{number}?", "chosen": "yes" * (1 + number % 5), "rejected": "no"},
    "ids": lambda number: {"input_ids": list(range(1, 2 + number % 31))},
}
OPTIONS = {
    "plain": {},
    "shuffled": {"shuffle": True},
    "skipping": {"shuffle": True, "on_error": "skip"},
}
RELEASED = {
    "texts plain": "78b1e72148cd",
    "texts shuffled": "8b1ea7f228d4",
    "texts skipping": "8b1ea7f228d4",
    "chats plain": "a4ddd07d156f",
    "chats shuffled": "5ef3aca6d2a7",
    "chats skipping": "5ef3aca6d2a7",
    "pairs plain": "a286cb96495e",
    "pairs shuffled": "21ddfd2c3624",
    "pairs skipping": "21ddfd2c3624",
    "ids plain": "60d47e16f8c3",
    "ids shuffled": "58526901bf87",
    "ids skipping": "58526901bf87",
}


def prepared_digest(folder, records, options):
    path = folder / "records.jsonl"
    path.write_text("".join(json.dumps(RECORDS[records](number)) + "\n" for number in range(300)))
    prepare = {"tokenizer": "bytes", "max_shard_bytes": 100_000} | OPTIONS[options]
    prepare |= {"side": "both"} if records == "pairs" else {}
    PackedLoader(make_config(path, 512, prepare=prepare, storage={"cache_dir": str(folder / "cache")}))
    (manifest,) = folder.glob("cache/prepared/*/manifest.json")
    digests = [shard["digest"] for shard in json.loads(manifest.read_text())["shards"]]
    assert len(digests) > 3
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()[:12]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("records", RECORDS)
def test_the_same_records_give_the_shards_that_the_release_prepared(tmp_path, records, options):
    assert prepared_digest(tmp_path, records, options) == RELEASED[f"{records} {options}"]


def test_a_file_that_was_saved_again_elsewhere_resumes_with_an_empty_cache(tmp_path):
    def loader(name, **layout):
        path = tmp_path / f"{name}.jsonl"
        path.write_text("".join(json.dumps(chat(number), **layout) + "\n" for number in range(40)))
        storage = {"cache_dir": str(tmp_path / f"{name}-cache")}
        return PackedLoader(make_config(path, 256, prepare={"tokenizer": "bytes"}, storage=storage))

    first, second = loader("first"), loader("second", separators=(",", ":"))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    unread = keys_of(first)
    assert keys_of(second) == unread and 0 < len(unread) < 40
