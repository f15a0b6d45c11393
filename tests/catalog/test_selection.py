"""Which samples a config reads: `where`, `holdout` and `exclude` over real shards."""

import functools
import gzip
import json
import math
import pickle
import shutil

import numpy as np
import pytest

from streampack import ShardWriter
from streampack.catalog.holdout import holdout_bound, is_held_out
from streampack.catalog.naming import sample_id, split_sample_id
from streampack.catalog.opening import open_sources
from streampack.catalog.selection import Selection
from streampack.config.load import load_config
from streampack.errors import ConfigError, StorageError
from tests.servers import FileServer
from tests.support import make_config

pytestmark = pytest.mark.filterwarnings("error:.*(where of source|data.exclude)")

LANGUAGES = ["en"] * 8 + ["de"] * 3 + ["fr"]
RECORDS = [
    {"input_ids": [at + 1] * (at + 2), "score": at / 10, "lang": lang, "toxic": at % 5 == 0}
    for at, lang in enumerate(LANGUAGES)
]


def write(folder, records=RECORDS, columns=("score", "lang", "toxic"), per_shard=4, **options):
    with ShardWriter(folder, index_columns=columns, max_shard_samples=per_shard, **options) as writer:
        writer.write_all(records)
    return str(folder)


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    """Three shards of four samples, with the keys 1-000000001 to 1-000000012."""
    return write(tmp_path_factory.mktemp("data") / "web")


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    """It has the same keys and the same names of shards."""
    return write(tmp_path_factory.mktemp("data") / "code", RECORDS[::-1], ())


def select(sources, where=None, **data):
    sources = [{"path": str(sources), "where": where}] if not isinstance(sources, list) else sources
    config = load_config(make_config(sources, data=data))
    catalog = open_sources(config)
    return Selection(config, catalog), catalog


def mask_of(selection, catalog):
    masks = []
    for number, shard in enumerate(catalog.shards):
        if selection.is_left_out(number):
            masks += [False] * shard.summary.samples
        else:
            own = selection.mask(number, *shard.lengths())
            assert own.dtype == bool and (selection.is_narrowed(number) or own.all())
            masks += own.tolist()
    return np.array(masks)


def read(*given, **data):
    """The numbers of the samples that are read, counted through all shards."""
    return np.flatnonzero(mask_of(*select(*given, **data))).tolist()


def left_out(sources, exclude):
    return np.flatnonzero(~mask_of(*select(sources, exclude=exclude))).tolist()


def described(*given, **data):
    return select(*given, **data)[0].describe(0)


def test_nothing_is_selected_by_default(web, code):
    selection, catalog = select([web, code])
    assert mask_of(selection, catalog).all()
    assert not any(map(selection.is_narrowed, range(6)))
    assert selection.describe(0) == {}


def test_energons_exclusions_hold_alone_and_beside_ours(web, tmp_path):
    folder = shutil.copytree(web, tmp_path / "web")
    (folder / ".nv-meta").mkdir()
    split = {"split_parts": {"train": ["shard-00000{0..2}.tar"]}, "exclude": ["shard-000001.tar/1-000000006"]}
    (folder / ".nv-meta/split.json").write_text(json.dumps(split))
    assert read(folder) == [at for at in range(12) if at != 5]
    assert left_out(folder, ["1-000000006", "1-000000007"]) == [5, 6]
    assert described(folder, exclude="1-000000006") == {}


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("score >= 0.7 and lang in ['en', 'de']", [7, 8, 9, 10]),
        ("3 < tokens <= 6", [2, 3, 4]),
        ("toxic or loss_tokens == 2", [0, 1, 5, 10]),
        ("length > loss_tokens and lang == 'fr'", [11]),
    ],
)
def test_where_reads_the_samples_that_meet_it(web, where, expected):
    assert read(web, where) == expected


def test_a_where_narrows_only_its_own_source(web, code):
    selection, catalog = select([code, {"path": web, "where": "toxic"}])
    assert [selection.is_narrowed(number) for number in range(6)] == [False] * 3 + [True] * 3
    assert np.flatnonzero(mask_of(selection, catalog)).tolist() == [*range(12), 12, 17, 22]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("scor > 1", "Did you mean 'score'. The columns are length, loss_tokens, lang, score, toxic. Name"),
        ("lang == en", "unknown column 'en'.* put it in quotes: 'en'"),
        ("lang > 3", "compares text with a number in `lang > 3`"),
        ("score in ['1']", "compares a number with text"),
        ("score", "compares a number with true or false.* `score > 0`"),
        ("toxic == 1", "compares true or false with a number"),
        ("lang == score", "compares text with a number"),
        ("score = 1", "at character 7"),
    ],
)
def test_a_wrong_where_is_refused_at_the_start(web, where, message):
    with pytest.raises(ConfigError, match=f"The where of source 'web' .*{message}"):
        select(web, where)


def test_a_column_that_only_some_shards_have_is_refused_unless_those_are_excluded(web, code, tmp_path):
    shutil.copytree(web, tmp_path / "all/a")
    shutil.copytree(code, tmp_path / "all/b")
    pattern = tmp_path / "all/*/*.tar"
    with pytest.raises(ConfigError, match=r"only some of its shards have: .*b/shard-000000.tar does not"):
        select(pattern, "toxic")
    assert read(pattern, "toxic", exclude=[f"all/b/shard-00000{at}.tar" for at in range(3)]) == [0, 5, 10]


def test_an_index_column_with_a_built_in_name_is_never_mistaken_for_it(tmp_path):
    records = [{"input_ids": [1] * (2 + at), "length": 9 - at} for at in range(3)]
    folder = write(tmp_path / "web", records, ["length"])
    with pytest.raises(ConfigError, match=r"both built in and an index column.* backticks .* tokens"):
        select(folder, "length > 2")
    assert read(folder, "`length` > 7 and tokens > 2") == [1]


def test_a_missing_value_is_an_error_only_where_it_decides(tmp_path):
    scores = [0.9, 0.1, None, 0.8, math.nan, None]
    records = [{"text": "x" * (at + 1), "score": score} for at, score in enumerate(scores)]
    folder = write(tmp_path / "web", records, ["score"], tokenizer="bytes")
    message = r"'1-000000003' of shard .*shard-000000.tar: its score .* `score is not null and score >= 0.7`"
    with pytest.raises(ConfigError, match=message):
        read(folder, "length > 0 and score >= 0.7")
    assert read(folder, "score is not null and score >= 0.7") == [0, 3]
    assert read(folder, "score is null or score >= 0.7") == [0, 2, 3, 4, 5]
    assert read(folder, "score >= 0.7 or length > 0") == [0, 1, 2, 3, 4, 5]
    assert read(folder, "score >= 0.7", exclude=["1-000000003", "shard-000001.tar"]) == [0, 3]


def test_a_text_that_no_shard_holds_gives_a_warning(web):
    with pytest.warns(UserWarning, match="has 'EN', which no sample has as its lang. Did you mean 'en'"):
        assert read(web, "lang in ['EN', 'fr']") == [11]


def test_the_holdout_is_a_stored_format():
    digests = np.array([0, 1, 2, 3, 4, 5, 2**63, 2**64 - 1], np.uint64)
    assert (holdout_bound(0.01), holdout_bound(0.5)) == (184467440737095517, 2**63)
    assert np.flatnonzero(is_held_out(digests, holdout_bound(0.5))).tolist() == [3, 4, 5, 6]
    first = 0xE220A8397B1DCDAF  # of SplitMix64 from the seed 0
    assert [is_held_out(digests, bound)[0] for bound in (first, first + 1)] == [False, True]
    assert is_held_out(np.arange(100_000, dtype=np.uint64), holdout_bound(0.01)).sum() == 1036


def test_the_stored_holdout_goes_by_content_alone(tmp_path):
    stored = functools.partial(read, holdout_by="stored")
    texts = [{"text": f"text {at}"} for at in range(60)]
    folder = write(tmp_path / "web", texts, (), 25, tokenizer="bytes")
    held = stored(folder, holdout=0.2, split="validation")
    assert (len(held), held[:6]) == (18, [1, 4, 5, 8, 13, 15])
    assert stored(folder, holdout=0.2) == stored(folder, holdout=0.2, split="train")
    assert sorted(held + stored(folder, holdout=0.2)) == list(range(60))
    assert set(held) < set(stored(folder, holdout=0.5, split="validation"))
    other = write(tmp_path / "other", texts[::-1] + texts, (), 50, tokenizer="bytes")
    found = stored([{"path": other, "name": "x", "weight": 3}], holdout=0.2, split="validation", seed=7)
    assert found == sorted([59 - at for at in held] + [60 + at for at in held])


def test_where_and_exclude_apply_to_both_splits(web):
    sides = [
        read(web, "not toxic", holdout=0.5, split=split, exclude=["1-000000002", "1-000000012"])
        for split in ("train", "validation")
    ]
    assert all(sides) and sorted(sides[0] + sides[1]) == [2, 3, 4, 6, 7, 8, 9]


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("web/shard-000001.tar", [4, 5, 6, 7]),
        ("shard-000001.tar", [4, 5, 6, 7]),
        ("{web}/shard-000001.tar", [4, 5, 6, 7]),
        ("file://{web}/../web/shard-000001.tar", [4, 5, 6, 7]),
        ("1-000000006", [5]),
        ("web/1-000000006", [5]),
        ("web/shard-000001.tar/1-000000006", [5]),
        ("shard-000001.tar/1-000000006", [5]),
        ("{web}/shard-000001.tar/1-000000006", [5]),
        ("web/shard-000001.tar#1", [5]),
        ("{web}/shard-000001.tar#1", [5]),
    ],
)
def test_every_form_of_an_entry(web, entry, expected):
    assert left_out(web, entry.format(web=web)) == expected


def test_a_sample_id_splits_into_what_made_it():
    assert split_sample_id(sample_id("a#1/b.tar", 12)) == ("a#1/b.tar", 12)
    assert split_sample_id("b.tar#x") is split_sample_id("12") is None


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("1-000000099", "'1-000000099', which matches no file, shard or sample"),
        ("bad-keys.txt", "matches no file"),
        ("web/shard-00001.tar", "Did you mean 'web/shard-000001.tar'"),
        ("web/shard-000001.tar/1-000000001", "matches no"),
        ("web/shard-000001.tar#4", "has 4 samples, numbered from 0"),
        ("1-000000001#1", "matches no"),
        ("{code}/shard-000001.tar", "matches no"),
        ("{code}", "matches no"),
    ],
)
def test_an_entry_that_matches_nothing_is_refused(web, code, entry, message):
    with pytest.raises(ConfigError, match=f"data.exclude has .*{message}"):
        select(web, exclude=["1-000000001", entry.format(code=code)])


def test_what_several_shards_have_must_be_qualified(web, code):
    forms = "web/shard-000001.tar/1-000000006 or code/shard-000001.tar/1-000000006"
    with pytest.raises(ConfigError, match=f"ambiguous.*{forms}"):
        select([web, code], exclude="1-000000006")
    with pytest.raises(ConfigError, match=r"ambiguous.*web/shard-000001.tar or code/shard-000001.tar"):
        select([web, code], exclude="shard-000001.tar")
    assert left_out([web, code], ["code/1-000000006", "web/shard-000000.tar/1-000000001"]) == [0, 17]


def test_a_folder_in_two_sources_is_not_ambiguous(web):
    sources = [{"path": web, "name": name} for name in "ab"]
    assert left_out(sources, ["1-000000001", "b/1-000000002"]) == [0, 12, 13]
    assert left_out(sources, f"{web}/shard-000002.tar") == [8, 9, 10, 11, 20, 21, 22, 23]


def test_a_key_may_hold_slashes(tmp_path):
    records = [{"__key__": key, "input_ids": [1, 2]} for key in ("a/1", "web/2", "3", "web/3")]
    folder = write(tmp_path / "web", records, ())
    assert left_out(folder, ["web/a/1", "web/2", "web/3"]) == [0, 1, 2]
    assert left_out(folder, ["a/1", "web/web/3"]) == [0, 3]


@pytest.mark.filterwarnings("ignore:.*seq_lengths")
def test_a_records_key_covers_its_samples_in_all_shards(tmp_path):
    records = [{"input_ids": [1, 2] * count, "seq_lengths": [2] * count} for count in (3, 3, 1)]
    first, second = (write(tmp_path / name, records, ()) for name in "ab")
    assert len(select(first)[1].shards) == 2
    assert left_out(first, "1-000000002") == [3, 4, 5]
    assert left_out(first, ["1-000000001#2", "a/1-000000002#3"]) == [1, 5]
    with pytest.raises(ConfigError, match="ambiguous"):
        select([first, second], exclude="1-000000002")


def test_the_key_of_a_turn_names_its_chat(tmp_path):
    turns = [{"role": role, "content": "x"} for role in ["user", "assistant"] * 2]
    folder = write(tmp_path / "chats", [{"messages": turns}] * 3, (), tokenizer="bytes", train_on="each")
    assert left_out(folder, ["1-000000002#2", "1-000000003"]) == [1, 2]
    with pytest.raises(ConfigError, match="matches no"):
        select(folder, exclude="1-000000002#3")


def test_no_file_of_a_left_out_shard_is_touched(web, tmp_path):
    folder = shutil.copytree(web, tmp_path / "web")
    for file in folder.glob("shard-000000*"):
        file.unlink()
    exclude = [
        "1-000000006",
        "web/shard-000000.tar/1-000000001",
        "web/shard-000000.tar#1",
        "shard-000000.tar",
    ]
    selection, catalog = select(folder, "lang == 'en'", exclude=exclude, holdout=1e-9)
    assert np.flatnonzero(mask_of(selection, catalog)).tolist() == [4, 6, 7]
    assert not selection.mask(0, np.ones(4), np.ones(4)).any()
    assert selection.describe(0)["exclude"].startswith("1 shard and 1 sample (")


def test_keys_are_read_only_of_the_shards_that_an_entry_could_mean(web, code, tmp_path):
    folder = shutil.copytree(code, tmp_path / "code")
    (folder / "shard-000000.tar.index").write_bytes(b"damaged")
    selection, _ = select(
        [web, str(folder)], exclude=["web/1-000000001", "code/shard-000001.tar/1-000000005"]
    )
    assert [number for number in range(6) if selection.is_narrowed(number)] == [0, 4]


def test_a_list_may_keep_the_keys_of_a_shard_that_is_excluded_too(web, tmp_path):
    (file := tmp_path / "bad.txt").write_text("1-000000001\n1-000000006\n")
    with pytest.warns(UserWarning, match="line 1, .* '1-000000001', .* taken to lie in excluded shards"):
        assert left_out(web, [file, "shard-000000.tar"]) == [0, 1, 2, 3, 5]
    with pytest.raises(ConfigError, match="Excluded shards are not searched"):
        select(web, exclude=["1-000000001", "shard-000000.tar"])
    file.write_text("a\nb\nc\nd\ne\n")
    with pytest.raises(ConfigError, match="one of 5 such entries"):
        select(web, exclude=[file, "shard-000000.tar"])


ENTRIES = ["1-000000001", "web/shard-000002.tar", "web/shard-000001.tar#0"]
LINES = "\n".join(ENTRIES)
LISTS = {
    "plain": LINES.encode(),
    "notepad": LINES.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": f"{LINES}\n".replace("\n", "\r\n").encode("utf-16"),
    "old mac": LINES.replace("\n", "\r").encode(),
    "untidy": ("# bad ones\n\n" + LINES.replace("\n", " \t\n\n\xa0 ") + f"\n{ENTRIES[0]}\n").encode(),
    "joined": b"".join(f"{entry}\n".encode("utf-8-sig") for entry in ENTRIES),
    "quoted": "\n".join(map(json.dumps, ENTRIES)).encode(),
    "json": json.dumps(ENTRIES, indent=1).encode("utf-8-sig"),
    "gzip": gzip.compress(LINES.encode()),
}


@pytest.mark.parametrize("kind", LISTS)
def test_a_list_is_read_as_people_save_it(web, tmp_path, kind):
    (tmp_path / "bad.txt").write_bytes(LISTS[kind])
    assert left_out(web, tmp_path / "bad.txt") == [0, 4, 8, 9, 10, 11]


@pytest.mark.parametrize("content", ["", "\n", "[]"])
def test_an_empty_list_excludes_nothing_and_says_so(web, tmp_path, content):
    (tmp_path / "bad.txt").write_text(content)
    with pytest.warns(UserWarning, match="bad.txt, .* has no entries"):
        assert described(web, exclude=tmp_path / "bad.txt") == {}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"1-000000001\n\nnope\n", "line 3, .* has 'nope', which matches no shard or sample"),
        (b'["1-000000001", 7]', "item 2, .* has '7'"),
        (b'["1-000000001", null]', "has null as item 2"),
        (b'["1-000000001",', "not a JSON list .*line 1"),
        (b'{"keys": []}', "JSON object"),
        (b"caf\xe9\n", "not text .* UTF-8"),
        (b"PAR1\0\0", "not text"),
        (gzip.compress(LINES.encode())[:-9], ""),
    ],
    ids=range(8),
)
def test_a_wrong_list_is_refused_by_file_and_place(web, tmp_path, content, message):
    (tmp_path / "bad.txt").write_bytes(content)
    with pytest.raises(ConfigError, match=f"bad.txt, .*{message}"):
        select(web, exclude=tmp_path / "bad.txt")


def test_remote_shards_and_lists(web, tmp_path):
    shutil.copytree(web, tmp_path / "web")
    (tmp_path / "bad.txt").write_text("web/shard-000001.tar#0\n")
    with FileServer(tmp_path) as server:
        exclude = [f"{server.url}/bad.txt?token=secret", f"{server.url}/web/shard-000000.tar?token=secret"]
        selection, catalog = select(f"{server.url}/web", "not toxic", exclude=exclude)
        selection.warm(range(3))
        fetched = len(server.served)
        assert np.flatnonzero(mask_of(selection, catalog)).tolist() == [6, 7, 8, 9, 11]
        assert len(server.served) == fetched
        assert not any("shard-000000" in name for name, _ in server.served)
        for name, kind in (("absent.txt", StorageError), ("web/shard-000009.tar", ConfigError)):
            with pytest.raises(kind, match=name) as error:
                select(f"{server.url}/web", exclude=f"{server.url}/{name}?token=secret")
            assert "secret" not in str(error.value)


def test_a_selection_is_picklable(web):
    selection, catalog = select(web, "score in [0.1, 0.2, 0.3] or toxic", holdout=0.3, exclude="1-000000001")
    mask = mask_of(selection, catalog)
    copy = pickle.loads(pickle.dumps(selection))
    assert (mask_of(copy, catalog) == mask).all() and copy.describe(0) == selection.describe(0)


def test_descriptions_are_a_stored_format(web):
    where = "10 < tokens <= 4096 and (loss_tokens in [2, 1] or loss_tokens >= 1e2)"
    assert described(
        web, where, holdout=0.01, holdout_by="stored", exclude=["shard-000001.tar", "1-000000001"]
    ) == {
        "where": "length <= 4096 and length > 10 and (loss_t... (73d368174728)",
        "holdout": "0.01 (train)",
        "exclude": "1 shard and 1 sample (ff84430226d4)",
    }
    assert described(web, "tokens<=9") == {"where": "length <= 9"}


def test_a_description_ignores_spelling_names_and_other_sources(web, code, tmp_path):
    first = described(web, "score>=0.7 and toxic", exclude=["1-000000001", "shard-000001.tar", "1-000000002"])
    (tmp_path / "bad.txt").write_text("new/1-000000002\nnew/shard-000001.tar\nnew/shard-000001.tar#0")
    moved = shutil.copytree(web, tmp_path / "moved")
    selection, _ = select(
        [code, {"path": moved, "name": "new", "where": "toxic == true AND .70 <= score"}],
        exclude=[tmp_path / "bad.txt", "code/shard-000000.tar", "new/shard-000000.tar#0"],
    )
    assert selection.describe(1) == first


def test_descriptions_differ_when_selections_do(web, tmp_path):
    long = "length in [" + ", ".join(map(str, range(50)))
    changed = write(tmp_path / "web", [*RECORDS[:-1], RECORDS[-1] | {"score": 0.0}])
    found = [
        *(described(web, where) for where in ("score > 0.7", "score >= 0.7", f"{long}]", f"{long}, 50]")),
        described(changed, "score > 0.7"),
        *(
            described(web, holdout=share, split=split)
            for share in (0.1, 0.2)
            for split in (None, "validation")
        ),
        *(described(web, exclude=f"shard-00000{at}.tar{end}") for at in "01" for end in ("", "#0", "#1")),
    ]
    assert len({json.dumps(each) for each in found}) == len(found)
    assert max(len(text) for each in found for text in each.values()) == 60
    assert described(changed, "toxic") == described(web, "toxic")


def test_a_description_of_the_first_shards_outlasts_an_append(web, tmp_path):
    before = described(write(tmp_path / "web", RECORDS[:8]), "toxic", exclude="1-000000001")
    selection, _ = select(web, "toxic", exclude=["1-000000001", "1-000000012"])
    assert selection.describe(0, shards=2) == before != selection.describe(0)
