"""`find` gives the samples that were planted, and the steps at which real loaders delivered them."""

import csv
import json
import random
import string

import pytest

from streampack import PackedLoader, ShardWriter, find
from streampack.cli.main import main
from streampack.errors import ConfigError, InputError, ShardError
from streampack.report.search import copies, scan
from streampack.report.search.copies import count_copies
from streampack.report.target import open_target
from tests.formats.tokens.writers import write_megatron
from tests.report.support import run_on
from tests.report.test_course import Run
from tests.support import make_config
from tests.tokenizers import CHATML

pytestmark = pytest.mark.filterwarnings("ignore:The steps are unknown|.*were passed over")
QUESTION = "Which river runs through Zürich, and into which lake does it not flow?"
SYSTEM = "You are a careful assistant, who answers every single question truthfully and in few words."


def prose(seed, words=20):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=5)) for _ in range(words))


def chat(question, answer="Yes.", system=None):
    turns = {"system": system, "user": question, "assistant": answer}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items() if text]}


def lines(path, records):
    path.write_text("".join(json.dumps(each) + "\n" if each else "\n" for each in records))
    return str(path)


def shards(folder, records, tokenizer="bytes", **options):
    with ShardWriter(folder, tokenizer, **options) as writer:
        writer.write_all({"text": each} if isinstance(each, str) else each for each in records)
    return str(folder)


def numbers(findings):
    return [int(each.rpartition("#")[2]) for each in findings.ids]


def delivered(config):
    return {each for batch in PackedLoader(config) for each in batch.sample_ids}


@pytest.mark.slow
def test_a_text_is_found_however_it_was_cut_and_a_template_never_counts(tmp_path, build_tokenizer):
    tokenizer = build_tokenizer(f"<|im_start|>system\n{SYSTEM}<|im_end|>\n{CHATML}", words=QUESTION)
    records = [
        chat(QUESTION),
        chat("So", f"See:{QUESTION}"),
        chat(QUESTION.encode().upper().decode()),
        chat("Which river"),
    ]
    folder = shards(tmp_path / "data", records, tokenizer)
    found = find(folder, QUESTION[2:26], tokenizer=tokenizer)
    assert numbers(found) == [0, 1] and [hit.is_trained for hit in found.hits] == [False, True]
    assert QUESTION[2:26] in found.hits[0].text
    long = build_tokenizer(words="z" * 100)
    assert numbers(
        find(shards(tmp_path / "long", ["z" * 99, "z" * 1000], long), "z" * 101, tokenizer=long)
    ) == [1]
    rendered = tokenizer.apply_chat_template(chat(QUESTION)["messages"][:1], tokenize=False)
    for item in (
        {"text": rendered},
        {"input_ids": tokenizer.encode(rendered)},
        chat(QUESTION, system=SYSTEM),
    ):
        against = lines(tmp_path / "eval.jsonl", [item])
        assert numbers(find(folder, against=against, tokenizer=tokenizer)) == [0, 1, 2]


def test_overlaps_survive_reformatting_but_shared_and_small_parts_do_not_count(tmp_path):
    task = "Answer the following question with one letter, and explain your reasoning step by step. "
    items = [
        {"instruction": SYSTEM, "question": task + prose(at), "answer": "The United States of America"}
        for at in range(40)
    ]
    items += [
        {"question": "Who wrote the Lusiads, and when?"},
        {"question": "Why?"},
        {"question": task + "2+2"},
    ]
    words = prose(3).split()
    hits = [prose(0), f"{prose(90)} {prose(1).upper()}!", prose(2).replace(" ", ",\n  ")]
    hits += [" ".join([*words[:9], "other", *words[10:]]), "Q: who wrote the lusiads and when", task + "2+2"]
    others = [task + prose(91), SYSTEM, "The United States of America", prose(4, 7), "Why?", task + "2+3"]
    others += [prose(5, 6) * 9, "Who wrote the Lusiads, and where?"]
    found = find(shards(tmp_path / "data", hits + others), against=lines(tmp_path / "eval.jsonl", items))
    assert numbers(found) == list(range(len(hits)))
    places = [f"{tmp_path}/eval.jsonl, line {line}" for line in (1, 2, 3, 4, 41, 43)]
    assert [hit.item for hit in found.hits] == places == found.found_items
    assert found.unsearched_items == [f"{tmp_path}/eval.jsonl, line 42"]


def test_the_shortest_question_is_found_at_every_offset_and_never_across_samples(tmp_path):
    short = prose(0, 5)[:-1]  # 24 letters
    records = [*("x" * at + short for at in range(17)), short[:14], short[14:]]
    folder = shards(tmp_path / "data", records)
    assert numbers(find(folder, against=lines(tmp_path / "e.jsonl", [{"text": short}]))) == list(range(17))
    halves = shards(tmp_path / "halves", [short[:14], short[14:]])
    assert numbers(find(halves, against=tmp_path / "e.jsonl")) == []
    assert numbers(find(folder, f"{short[:14]}<|end|>{short[14:]}")) == []


def test_half_of_a_text_is_found_at_every_offset_though_it_lies_in_short_runs(tmp_path):
    text = prose(0, 24).replace(" ", "")  # 120 letters
    halves = [f"{'0' * at}{text[:30]}00{text[60:90]}" for at in range(8)]
    folder = shards(tmp_path / "data", [*halves, *(each[:-1] for each in halves)])
    assert numbers(find(folder, against=lines(tmp_path / "e.jsonl", [{"text": text}]))) == list(range(8))


def test_an_evaluation_set_may_be_any_input(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    folder, texts = shards(tmp_path / "data", map(prose, range(6))), [prose(1), prose(4)]
    (tmp_path / "test.txt").write_text("\n".join(texts))
    (tmp_path / "array.json").write_text(json.dumps([chat(text)["messages"] for text in texts]))
    parquet.write_table(pyarrow.table({"odd": [[text] for text in texts]}), tmp_path / "rows.parquet")
    for name, header in (("header.csv", [["stem", "gold"]]), ("bare.csv", [])):
        with open(tmp_path / name, "w", newline="") as file:
            csv.writer(file).writerows([*header, *([text, "A"] for text in texts)])
    shards(tmp_path / "shards", texts)
    for name in ("test.txt", "array.json", "rows.parquet", "header.csv", "bare.csv", "shards"):
        assert numbers(find(folder, against=tmp_path / name)) == [1, 4], name
    (tmp_path / "bad.jsonl").write_text(f'{{"text": "{texts[0]}"}}\n{{"text": \n')
    with pytest.raises(InputError, match=r"bad\.jsonl, line 2"):
        find(folder, against=tmp_path / "bad.jsonl")
    with pytest.raises(InputError, match="nothing could be found"):
        find(folder, against=lines(tmp_path / "short.jsonl", [{"text": "Why?"}]))


def test_token_files_and_long_samples_are_read_in_parts(tmp_path, monkeypatch):
    for name, value in {"LONGEST_PART": 100, "TOKENS_AT_ONCE": 150, "TOKENS_A_JOB": 400}.items():
        monkeypatch.setattr(scan, name, value)
    monkeypatch.setattr(copies, "ROWS_IN_MEMORY", 2)
    long = f"{prose(0, 15)} {QUESTION} {prose(1, 40)}"
    texts = [prose(2, 5), long, prose(3, 9), long + "!", long, prose(2, 5)]
    write_megatron(tmp_path / "corpus", [list(text.encode()) for text in texts], name="web")
    config = make_config(tmp_path / "corpus", packing={"overlong": "split"})
    with pytest.raises(ConfigError, match="--tokenizer"):
        find(config, QUESTION)
    found = find(config, QUESTION, tokenizer="bytes")
    assert numbers(found) == [1, 3, 4] and found.hits[0].source == "web.bin, document 1"
    assert [len(hit.steps) for hit in found.hits] == [2, 2, 2]  # of its seven pieces
    ids = lines(tmp_path / "ids.jsonl", [{"input_ids": list(QUESTION.encode())}])
    assert numbers(find(config, against=ids)) == [1, 3, 4]
    assert numbers(find(config, duplicates=True)) == [4, 5] and count_copies(open_target(config)) == 2


@pytest.mark.parametrize("way", ["written", "raw", "lazy"])
def test_a_hit_has_its_line_and_the_list_excludes_it(tmp_path, way):
    records = [{"text": prose(at, 3 if way != "lazy" else 200)} for at in range(300)]
    records[5], records[290] = None, {"text": QUESTION}
    path = lines(tmp_path / "train.jsonl", records)
    config = make_config(path, 4096, prepare={"tokenizer": "bytes", "lazy": way == "lazy"})
    if way == "written":
        with pytest.raises(SystemExit, match="0"):
            main(["write", path, "--out", str(tmp_path / "data"), "--tokenizer", "bytes"])
        config = make_config(tmp_path / "data", 4096)
    (hit,) = find(config, "runs through", out=tmp_path / "list.txt").hits
    assert hit.source == f"{path}, line 291"
    batches = [batch.sample_ids for batch in PackedLoader(config)]
    assert [each.step for each in hit.steps] == [at for at, ids in enumerate(batches) if hit.id in ids] != []
    config["data"]["exclude"] = [str(tmp_path / "list.txt")]
    assert delivered(config) == {each for ids in batches for each in ids} - {hit.id}
    assert find(config, "runs through").hits[0].left_out == "data.exclude"
    if way == "written":
        lines(tmp_path / "train.jsonl", records[1:])
        assert find(config, "runs through").hits[0].source == f"{path}, record 290"


def test_steps_and_ranks_are_those_of_a_real_run_with_changes(tmp_path):
    def records(first):
        return [
            f"{prose(at, at % 9)} needle" if at % 7 == 0 else prose(at, 3) for at in range(first, first + 60)
        ]

    web, code = (
        shards(tmp_path / name, records(first), max_shard_samples=25)
        for name, first in [("web", 0), ("code", 99)]
    )

    def config(width, size, **data):
        sources = [{"name": "web", "path": web, "weight": 1}, {"name": "code", "path": code, "weight": 2}]
        return make_config(sources[:: -1 if data else 1], width, data=data, loader={"batch_size": size})

    run = Run(tmp_path).resume(config(64, 2), 2).train(9).call("set_weights", {"web": 3, "code": 1}).train(4)
    run.resume(config(96, 1, exclude=["web/shard-000000.tar#7"]), 3).train(11).target()
    found = find(run.config, "needle", state=run.file, last_step=29)
    run.train(6)
    assert len(found) == 17 and found.steps == range(30)
    for hit in found.hits:
        real = [
            (at, rank, at < 24)
            for at, step in enumerate(run.steps)
            for rank in range(len(step))
            if hit.id in step[rank]
        ]
        assert [(each.step, each.rank, each.is_past) for each in hit.steps] == real != []


def test_it_says_why_a_text_is_not_trained(tmp_path):
    records = [{"text": f"needle {prose(at, 2)}", "score": at} for at in range(20)]
    pair = {"prompt": "Hi", "chosen": "a needle", "rejected": "no"}
    folder = shards(
        tmp_path / "data", [*records, {"text": prose(0) + "needle", "score": 9}], index_columns="score"
    )
    sources = [{"path": folder, "where": "score > 0", "weight": 1}]
    sources += [
        {"path": shards(tmp_path / name, [pair], side="both"), "weight": weight}
        for name, weight in [("off", 0), ("on", 1)]
    ]
    config = make_config(sources[:1], data={"holdout": 0.3}, packing={"overlong": "truncate"})
    hits, trained = find(config, "needle").hits, delivered(config)
    expected = ["where", *(None if hit.id in trained else "data.holdout" for hit in hits[1:20])]
    assert [hit.left_out for hit in hits[:20]] == expected and {None, "data.holdout"} < set(expected)
    config["data"] = {"sources": sources}
    hits = find(config, "needle").hits[20:]
    assert [hit.left_out for hit in hits] == ["packing.overlong", "a weight of 0", None]
    assert [bool(hit.steps) for hit in hits] == [False, False, True]


def test_all_but_one_trained_copy_are_listed_and_inspect_counts_them(tmp_path, capsys):
    pair = {"prompt": "Hi", "chosen": "a", "rejected": "b"}
    first = shards(tmp_path / "first", ["one", "two", "two", "three", "one!"])
    second = shards(tmp_path / "second", ["three", "one", "one"])
    pairs = shards(tmp_path / "pairs", [pair, pair | {"chosen": "b", "rejected": "a"}, pair], side="both")
    config = make_config([first, second], data={"exclude": ["first/shard-000000.tar#0"]})
    found = find(config, duplicates=True, out=(out := tmp_path / "copies.txt"))
    kept = {
        hit.id.replace("/shard-000000.tar", ""): hit.copy_of.replace("/shard-000000.tar", "")
        for hit in found.hits
    }
    assert kept == {
        "first#0": "second#1",
        "first#2": "first#1",
        "second#0": "first#3",
        "second#2": "second#1",
    }
    assert "duplicates   3 samples (42.9%)" in run_on(config, tmp_path, capsys)
    config["data"]["exclude"] = [str(out)]
    assert len(delivered(config)) == 4 and count_copies(open_target(config)) == 0
    find(config, "one!", out=out)
    assert out.read_text().split() == [*found.ids, "first/shard-000000.tar#4"]
    assert numbers(find(pairs, duplicates=True)) == [2]


@pytest.mark.slow
def test_samples_that_differ_only_in_their_pictures_are_no_copies(tmp_path):
    from tests.media.pictures.processors import encoded, noise, tiny_processor

    images = [encoded(noise(20, 20)), encoded(noise(20, 20).rotate(90))]
    with ShardWriter(tmp_path / "data", processor=tiny_processor("idefics3")) as writer:
        writer.write_all(chat("<image>What?") | {"images": [images[at]]} for at in (0, 1, 0))
    assert numbers(find(tmp_path / "data", duplicates=True)) == [2]


def test_damage_stops_a_search_unless_the_run_passes_over_it(tmp_path):
    config = make_config(shards(tmp_path / "data", ["a needle", "needle in hay"]))
    file = tmp_path / "data/shard-000000.tar"
    file.write_bytes(file.read_bytes().replace("hay".encode("utf-16-le"), bytes(6)))
    with pytest.raises(ShardError, match=r"loader\.on_error"):
        find(config, "needle")
    config["data"]["exclude"] = ["data/shard-000000.tar#1"]
    with pytest.warns(UserWarning, match=r"Damaged samples were not searched \(1\)"):
        assert numbers(find(config, "needle")) == [0]


def test_users_text_stays_text_in_the_terminal_and_in_the_list(tmp_path, capsys):
    text = "a=[red]needle[/red] \x1b[2J\nFound 9"
    config = make_config([{"name": "# odd\x1b", "path": shards(tmp_path / "data", [text, "hay"])}])
    output = run_on(config, tmp_path, capsys, "a=[red]", "--out", out := tmp_path / "list", command="find")
    assert "[[a=[red]]]needle[/red] \\x1b[2J\\nFound 9" in output and "\x1b" not in output
    assert "step 0 on rank 0" in output and "Found 1 of 2 samples" in output
    result = json.loads(run_on(config, tmp_path, capsys, "hay", "data.seed=1", "--json", command="find"))
    assert result["hits"][0]["steps"] == [{"step": 0, "rank": 0, "is_past": False}]
    config["data"]["exclude"] = [str(out)]
    assert delivered(config) == set(result["ids"])
    for arguments, message in [
        ([], "one thing"),
        (["hay", "--duplicates"], "one thing"),
        ([" "], "0 characters"),
        (["hay", "--out", tmp_path / "run.yaml"], "no list of sample ids"),
    ]:
        assert message in run_on(config, tmp_path, capsys, *arguments, command="find", status=1)


def test_a_terminal_gets_a_progress_bar(tmp_path, capsys, monkeypatch):
    config = make_config(shards(tmp_path / "data", ["needle", "hay"]))
    monkeypatch.setenv("FORCE_COLOR", "1")  # so that the captured stream counts as a terminal
    monkeypatch.setenv("TERM", "xterm")
    capsys.readouterr()
    find(config, "needle")
    drawn = capsys.readouterr().err
    assert "100%" in drawn and "11 tokens" in drawn
