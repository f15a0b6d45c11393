"""Each kind of record that is easy to misread, in each file format and under a real template too."""

import csv
import json
import re

import pyarrow
import pyarrow.parquet
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from streampack import PackedLoader, ShardWriter, register_shape, show_samples
from streampack.config.prepare import PrepareConfig
from streampack.errors import ConfigError, InputError
from streampack.records.shapes.adapters import CUSTOM_SHAPES
from streampack.records.tokenizers.tokenizer import load_tokenizer
from streampack.write.summary import summary_lines
from tests.support import make_config
from tests.write.support import (
    WEATHER,
    call,
    chat,
    convert,
    encode,
    example_of,
    labelled,
    reply,
    samples_in,
    save,
    say,
    shown,
)

Q, A = say("user", "Q"), say("assistant", "A")
OSLO, ROME = (call(city, as_string=False)["function"] for city in ("Oslo", "Rome"))
SCHEMA = WEATHER["function"]["parameters"]
TOOL = {"name": "get_weather", "description": "Tell the weather."}
# Every log of an agent below must equal this one.
AGENT = {
    "tools": [WEATHER],
    "messages": [say("system", "S"), Q, say("assistant", "", tool_calls=[call("Oslo")]), reply("R"), A],
}


def untrained(text="B"):
    return say("assistant", text, weight=0)


def parts(*pairs):
    return [{"type": "text", "text": text, "train": trained} for text, trained in pairs]


# A record, the plain record that it must equal, and the options for reading it.
KINDS = {
    **{
        f"turn flag {name}": (
            {"messages": [Q, say("assistant", "B", **{name: value}), Q, A]},
            {"messages": [Q, untrained(), Q, A]},
            {},
        )
        for name, value in [
            ("loss", False),
            ("loss_mask", 0),
            ("trainable", False),
            ("masked", True),
            ("loss_scale", 0.0),
            ("step_loss_mask", 0),
        ]
    },
    "kto label": (chat("Q", "A") | {"label": True}, chat("Q", "A"), {}),
    "transcript": (
        {
            "chosen": "\n\nHuman: Q\n\nAssistant: B\n\nHuman: Q\n\nAssistant: A",
            "rejected": "\n\nHuman: Q\n\nAssistant: C",
        },
        chat("Q", "B", "Q", "A"),
        {"side": "chosen"},
    ),
    "transcript as the prompt": (
        {
            "prompt": "\n\nHuman: Q\n\nAssistant: B\n\nHuman: Q\n\nAssistant:",
            "chosen": " A",
            "rejected": " C",
        },
        {"messages": [Q, untrained(), Q, A]},
        {"side": "chosen"},
    ),
    "rejected beside a chat": (
        chat("Q", "B") | {"rejected_response": "A"},
        chat("Q", "A"),
        {"side": "rejected"},
    ),
    "chosen beside a rejected": (
        chat("Q", "A") | {"rejected_response": "B"},
        chat("Q", "A"),
        {"side": "chosen"},
    ),
    "rejected messages": (
        chat("Q", "B") | {"rejected_messages": [Q, A]},
        chat("Q", "A"),
        {"side": "rejected"},
    ),
    "parallel calls apart": (
        {
            "conversations": [
                {"from": "human", "value": "Q"},
                *({"from": "function_call", "value": json.dumps(each)} for each in (OSLO, ROME)),
                *({"from": "observation", "value": text} for text in "RT"),
                {"from": "gpt", "value": "A"},
            ]
        },
        {
            "messages": [
                Q,
                say("assistant", "", tool_calls=[call("Oslo"), call("Rome", 2)]),
                reply("R"),
                reply("T", 2),
                A,
            ]
        },
        {},
    ),
    "context as a list": (
        {"question": "Q", "context": ["C", "D"], "answer": "A"},
        chat("Q\n\nC\n\nD", "A"),
        {},
    ),
    "input as an object": (
        {"instruction": "Q", "input": {"n": 1}, "output": "A"},
        chat('Q\n\n{"n": 1}', "A"),
        {},
    ),
    "query of a preference": (
        {"query": "Q", "chosen": "A", "rejected": "B"},
        chat("Q", "A"),
        {"side": "chosen"},
    ),
    "context of a preference": (
        {"context": [Q], "chosen": "B", "rejected": "A"},
        chat("Q", "A"),
        {"side": "rejected"},
    ),
    "second prompt": ({"instruction": "I", "question": "Q", "answer": "A"}, chat("I\n\nQ", "A"), {}),
    "rendered prompt": ({"instruction": "Q", "output": "A", "prompt": "### Q ### A"}, chat("Q", "A"), {}),
    "answer beside messages": (
        chat("Q", "B", "Q") | {"response": "A"},
        {"messages": [Q, untrained(), Q, A]},
        {},
    ),
    "replies": (chat("Q") | {"replies": ["A"]}, chat("Q", "A"), {}),
    "keys of messages": (
        AGENT
        | {
            "messages": [
                say("system", "S"),
                Q,
                {"role": "assistant", "toolCalls": [call("Oslo")]},
                {"role": "tool", "output": "R"},
                A,
            ]
        },
        AGENT,
        {},
    ),
    "Anthropic": (
        {
            "system": [{"type": "text", "text": "S", "cache_control": {"type": "ephemeral"}}],
            "tools": [TOOL | {"input_schema": SCHEMA}],
            "messages": [
                say("user", [{"type": "text", "text": "Q"}]),
                say(
                    "assistant",
                    [{"type": "tool_use", "id": "t", "name": "get_weather", "input": {"city": "Oslo"}}],
                ),
                say(
                    "user",
                    [{"type": "tool_result", "tool_use_id": "t", "content": [{"type": "text", "text": "R"}]}],
                ),
                say("assistant", [{"type": "text", "text": "A"}]),
            ],
        },
        AGENT,
        {},
    ),
    "Bedrock": (
        {
            "schemaVersion": "bedrock-conversation-2024",
            "system": [{"text": "S"}],
            "toolConfig": {"tools": [{"toolSpec": TOOL | {"inputSchema": {"json": SCHEMA}}}]},
            "messages": [
                say("user", [{"text": "Q"}]),
                say(
                    "assistant",
                    [{"toolUse": {"toolUseId": "t", "name": "get_weather", "input": {"city": "Oslo"}}}],
                ),
                say("user", [{"toolResult": {"toolUseId": "t", "content": [{"text": "R"}]}}]),
                say("assistant", [{"text": "A"}]),
            ],
        },
        AGENT,
        {},
    ),
    "Gemini": (
        {
            "systemInstruction": {"parts": [{"text": "S"}]},
            "tools": [{"functionDeclarations": [WEATHER["function"]]}],
            "contents": [
                {"role": "user", "parts": [{"text": "Q"}]},
                {
                    "role": "model",
                    "parts": [{"functionCall": {"name": "get_weather", "args": {"city": "Oslo"}}}],
                },
                {"parts": [{"functionResponse": {"name": "get_weather", "response": {"t": 5}}}]},
                {"role": "model", "parts": [{"text": "Hm", "thought": True}, {"text": "A"}]},
            ],
        },
        AGENT | {"messages": [*AGENT["messages"][:3], reply('{"t": 5}'), A | {"reasoning_content": "Hm"}]},
        {},
    ),
    "Responses": (
        {
            "instructions": "S",
            "tools": [{"type": "function", **WEATHER["function"]}],
            "input": [
                say("user", [{"type": "input_text", "text": "Q"}]),
                {
                    "type": "function_call",
                    "call_id": "c",
                    "name": "get_weather",
                    "arguments": '{"city": "Oslo"}',
                },
                {"type": "function_call_output", "call_id": "c", "output": "R"},
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
                {"type": "message", **say("assistant", [{"type": "output_text", "text": "A"}])},
            ],
        },
        AGENT | {"messages": [*AGENT["messages"][:4], A | {"reasoning_content": "Hm"}]},
        {},
    ),
    "ms-swift's roles": (
        {
            "tools": json.dumps([WEATHER]),
            "messages": [
                say("system", "S"),
                Q,
                say("tool_call", json.dumps(OSLO)),
                say("tool_response", "R"),
                A,
            ],
        },
        AGENT,
        {},
    ),
    "ms-swift's columns": (
        {"system": "S", "query": "Q", "response": "A", "history": [["P", "B"]]},
        {"messages": [say("system", "S"), *chat("P", "B", "Q", "A")["messages"]]},
        {},
    ),
    "XTuner": (
        {"conversation": [{"system": "S", "input": "P", "output": "B"}, {"input": "Q", "output": "A"}]},
        {"messages": [say("system", "S"), *chat("P", "B", "Q", "A")["messages"]]},
        {},
    ),
    "XTuner's documents": ({"conversation": [{"input": "", "output": "T"}]}, {"text": "T"}, {}),
    "pairs": ({"conversation": [{"human": "Q", "assistant": "A"}]}, chat("Q", "A"), {}),
    "pairs as lists": ({"messages": [["P", "B"], ["Q", "A"]]}, chat("P", "B", "Q", "A"), {}),
    "strings": ({"data": ["P", "B", "Q", "A"]}, chat("P", "B", "Q", "A"), {"columns": {"messages": "data"}}),
    "input and output": ({"input": "Q", "output": "A"}, chat("Q", "A"), {}),
    "thought before a call": (
        {"messages": [Q, say("function_call", f"<think>Hm</think>\n{json.dumps(OSLO)}")]},
        {"messages": [Q, say("assistant", "", reasoning_content="Hm", tool_calls=[call("Oslo")])]},
        {},
    ),
    "one answer in a list": (
        {"question": "Q", "answers": {"text": ["A", "A"], "start": [1, 1]}},
        chat("Q", "A"),
        {"columns": {"answer": "answers.text"}},
    ),
    "the second answer": (
        {"question": "Q", "all": ["B", "A"]},
        chat("Q", "A"),
        {"columns": {"answer": "all.1"}},
    ),
    "an object as the answer": ({"prompt": "Q", "completion": {"n": 1}}, chat("Q", '{"n": 1}'), {}),
}
# A table's cell is text, which is only parsed where it can be nothing but messages or tools.
NOT_IN_A_CELL = {
    "context as a list",
    "input as an object",
    "replies",
    "Anthropic",
    "Bedrock",
    "Gemini",
    "Responses",
    "XTuner's documents",
    "one answer in a list",
    "the second answer",
}


@pytest.fixture(scope="module")
def qwen(with_trl_template):
    return with_trl_template("qwen3")


@pytest.mark.parametrize("kind", KINDS)
def test_it_equals_the_plain_record(tmp_path, qwen, kind):
    record, plain, options = KINDS[kind]
    assert labelled(record, qwen, **options) == labelled(plain, qwen)
    paths = [save(tmp_path / "a.jsonl", [record])]
    if kind not in NOT_IN_A_CELL:
        with (tmp_path / "a.csv").open("w", newline="") as file:
            cells = [
                json.dumps(value) if isinstance(value, list | dict) else value for value in record.values()
            ]
            csv.writer(file).writerows([record, cells])
        paths.append(tmp_path / "a.csv")
    if kind not in ("Responses", "Anthropic"):  # Arrow takes no column of mixed types
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "a.parquet")
        paths.append(tmp_path / "a.parquet")
    convert(paths, tmp_path / "out", **options)
    assert [shown(sample) for sample in samples_in(tmp_path / "out").values()] == [labelled(plain)] * len(
        paths
    )


@pytest.mark.parametrize(
    "answer",
    [
        [say("assistant", parts(("No.", False), (" Yes.", True)))],
        [say("assistant", "No. Yes.", train_detail=[{"begin_offset": 3, "end_offset": 7, "train": True}])],
        [untrained("No."), say("assistant", " Yes.")],
    ],
    ids=["parts", "ranges", "prefill"],
)
def test_an_untrained_part_of_an_answer(chatml, answer):
    assert labelled({"messages": [Q, *answer]}).endswith("<|assistant|>No.« Yes.<|end|>»")
    assert labelled({"messages": [Q, *answer]}, chatml).endswith("assistant\nNo.« Yes.<|im_end|>»\n")


def test_a_prompts_last_message_is_a_prefill_and_two_finished_ones_are_paragraphs():
    record = {"prompt": [Q, say("assistant", "It is:")], "completion": "5"}
    assert labelled(record).endswith("<|assistant|>It is:«5<|end|>»")
    assert labelled({"messages": [Q, say("assistant", "Hm."), A]}).endswith("«Hm.\n\nA<|end|>»")
    two_speakers = {"messages": [Q, A | {"name": "one"}, A | {"name": "two"}]}
    assert labelled(two_speakers).count("<|assistant|>") == 2
    with pytest.raises(InputError, match="cannot be masked inside a turn"):
        labelled({"messages": [Q, say("assistant", "", weight=0, tool_calls=[call("Oslo")]), A]})


def test_a_flag_outside_the_answers_counts_when_all_is_trained(chatml):
    record = {"messages": [say("user", "Hi there", loss=False), A]}
    assert labelled(record, train_on="all").startswith("«<|user|>»Hi there«<|end|>")
    assert "user\n»Hi there«<|im_end|>" in labelled(record, chatml, train_on="all")


@pytest.mark.parametrize("label", [{"label": False}, {"label": "False"}, {"label": 0}, {"kto_tag": False}])
@pytest.mark.parametrize("record", [chat("Q", "A"), {"instruction": "Q", "output": "A"}])
def test_an_answer_labelled_bad_is_a_bad_record_unless_the_label_is_kept_or_ignored(record, label):
    with pytest.raises(InputError, match="an answer not to learn"):
        example_of(record | label)
    assert example_of(record | label, keep=list(label)).extras == label
    assert not example_of(record | label, ignore=list(label)).unused


def test_a_prompt_whose_first_message_has_no_content_is_still_messages():
    record = {"prompt": [say("system", None), Q], "completion": "A"}
    assert labelled(record) == labelled({"messages": [say("system", ""), Q, A]})


def test_a_bare_list_with_a_wrong_first_role_is_told_so(tmp_path):
    with pytest.raises(InputError, match=r"line 1.*message 1.*the role 'usr' is unknown"):
        convert(save(tmp_path / "a.jsonl", [[say("usr", "Q"), A]]), tmp_path / "out")


def test_a_side_is_never_written_for_the_other():
    with pytest.raises(ConfigError, match="--side chosen or --side rejected"):
        example_of(chat("Q", "A") | {"rejected_response": "B"})
    with pytest.raises(InputError, match="has no rejected answer"):
        example_of(chat("Q", "A"), side="rejected")


def test_an_end_token_is_never_doubled(chatml):
    assert labelled({"text": "Hi<|im_end|>\n"}, chatml) == "«Hi<|im_end|>\n»"
    assert labelled(chat("Q", "A<|im_end|>\n"), chatml) == labelled(chat("Q", "A"), chatml)


def test_unknown_tokens_are_told():
    words = Tokenizer(models.WordLevel({"<unk>": 0, "x": 1, "<end>": 2}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = load_tokenizer(PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>"))
    assert not encode({"text": "x x"}, tokenizer)[1]
    assert "unknown token, <unk>" in encode({"text": "x y"}, tokenizer)[1].pop()


def test_a_records_own_variables_overrule_the_options(with_trl_template):
    tokenizer = with_trl_template("gptoss", template_variables={"reasoning_effort": "low"})
    record = chat("Q", "A") | {"chat_template_kwargs": {"reasoning_effort": "high", "mood": 1}}
    assert "Reasoning: high" in labelled(record, tokenizer) and "Reasoning: low" in labelled(
        chat("Q", "A"), tokenizer
    )
    assert "'chat_template_kwargs' sets 'mood', which no template reads" in encode(record, tokenizer)[1]
    with pytest.raises(InputError, match="sets 'tools', which is no variable"):
        example_of(chat("Q", "A") | {"chat_template_kwargs": {"tools": []}})


def test_replies_and_tools_that_a_record_spells_out_appear_once(with_trl_template):
    tokenizer = with_trl_template("qwen2_5")
    system = say("system", f"<tools>{json.dumps([WEATHER])}</tools>")
    wrapped = "\n".join(f"<tool_response>\n{text}\n</tool_response>" for text in "RT")
    hermes = {"tools": [WEATHER], "messages": [system, Q, A, say("tool", wrapped), A]}
    plain = {"messages": [system, Q, A, say("tool", "R"), say("tool", "T"), A]}
    assert labelled(hermes, tokenizer) == labelled(plain, tokenizer)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_1", "gptoss"])
@pytest.mark.parametrize("empty", ["", " \n"])
def test_an_empty_reply_or_later_question_is_no_fault(with_trl_template, template, empty):
    tokenizer = with_trl_template(template)

    def trained(text):
        asking = say("assistant", "", tool_calls=[call("Oslo")])
        record = {"tools": [WEATHER], "messages": [Q, asking, reply(text), A, say("user", text), A]}
        return [piece.partition("»")[0] for piece in labelled(record, tokenizer).split("«")[1:]]

    assert trained(empty) == trained("R")


def test_without_a_template_plain_texts_are_joined(build_tokenizer):
    tokenizer = load_tokenizer(build_tokenizer(), PrepareConfig(chat_template="none"))
    pair = {"prompt": "it is", "chosen": " fine", "rejected": " not"}
    assert labelled(pair, tokenizer, side="rejected") == "it is« not<|im_end|>»"
    transcript = {"chosen": "\n\nHuman: Q\n\nAssistant: fine", "rejected": "x"}
    assert labelled(transcript, tokenizer, side="chosen") == "\n\nHuman: Q\n\nAssistant:« fine<|im_end|>»"


@pytest.mark.parametrize(
    ("train_on", "expected"),
    [
        ("assistant", "Human: P|Assistant:« B»|Human: Q|Assistant:« A<|im_end|>»"),
        ("last", "Human: P|Assistant: B|Human: Q|Assistant:« A<|im_end|>»"),
        ("last", "Human: P|Assistant: B|Human: Q|Assistant:« A»|Assistant:« C»|Human: R<|im_end|>"),
        ("last", "Human: P|Assistant:« B»|Human: Q|Assistant:<|im_end|>"),
    ],
)
def test_without_a_template_a_transcript_trains_the_same_answers(build_tokenizer, train_on, expected):
    tokenizer = load_tokenizer(build_tokenizer(), PrepareConfig(chat_template="none"))
    expected = re.sub(r"\|(?=Human|Assistant)", "\n\n", expected)
    transcript = re.sub("[«»]", "", expected).removesuffix("<|im_end|>")
    assert labelled({"messages": transcript}, tokenizer, train_on=train_on) == expected


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"completion": " A", "context": "C"}, {}),
        ({"completion": " A", "history": [["P", "B"]]}, {}),
        ({"context": "C"}, {"train_on": "none", "columns": {"context": "context"}}),
        ({"history": [["P", "B"]]}, {"train_on": "none"}),
    ],
)
def test_a_transcript_that_other_columns_add_to_needs_a_template(build_tokenizer, columns, options):
    tokenizer = load_tokenizer(build_tokenizer(), PrepareConfig(chat_template="none"))
    with pytest.raises(ConfigError, match="needs a chat template"):
        encode({"prompt": "Human: Q\n\nAssistant:"} | columns, tokenizer, **options)


@pytest.mark.parametrize("column", ["prompt", "messages"])
def test_training_on_all_takes_in_the_answers_inside_a_prompt(chatml, column):
    whole = chat("P", "B", "Q", "A")
    record = {column: whole["messages"][:-1], "completion": "A"}
    for tokenizer in (load_tokenizer("bytes"), chatml):
        assert encode(record, tokenizer, train_on="all")[0]["loss_mask"].all()
        assert labelled(record, tokenizer) == labelled(whole, tokenizer, train_on="last")
    record[column][1]["weight"] = 0
    assert "»B<|end|>«" in labelled(record, train_on="all")


def test_segments_are_trained_as_they_are_labelled(chatml):
    record = {"segments": [{"label": False, "text": "it is"}, {"label": True, "text": " fine"}]}
    assert labelled(record) == "it is« fine<|end|>»" and labelled(record, chatml) == "it is« fine<|im_end|>»"
    record["segments"].append({"label": False, "text": " today"})
    assert labelled(record, chatml) == "it is« fine» today<|im_end|>"


@pytest.mark.parametrize("layout", ["lines", "spread", "nested"])
def test_a_bare_list_of_messages_is_one_conversation(tmp_path, layout):
    chats = [chat("P", "B")["messages"], [Q, A]]
    text = (
        json.dumps(chats)
        if layout == "nested"
        else "\n".join(json.dumps(each, indent=layout == "spread" or None) for each in chats)
    )
    convert(save(tmp_path / "a.json", text), tmp_path / "out")
    assert [shown(sample) for sample in samples_in(tmp_path / "out").values()] == [
        labelled({"messages": each}) for each in chats
    ]


@pytest.mark.parametrize(
    ("record", "key", "looks"),
    [
        (chat("<image>Q", "A") | {"images": ["a.png"]}, "images", "a picture"),
        (chat("Q", "A") | {"image_url": "https://example.com/a"}, "image_url", "a picture"),
        ({"input_ids": [1, 2], "pixel_values": [[0.5]]}, "pixel_values", "a picture"),
        (chat("Q", "A") | {"response": "Other"}, "response", "an answer"),
        ({"question": "Q", "answer": "A", "solution": "Steps"}, "solution", "an answer"),
        ({"text": "T", "prompt": "Write it"}, "prompt", "a prompt"),
        ({"system": "Another one", "messages": [say("system", "One"), Q, A]}, "system", "a prompt"),
        (chat("Q", "A") | {"is_correct": False}, "is_correct", "a label"),
        (chat("Q", "A") | {"loss_mask": [0, 1]}, "loss_mask", "a loss flag"),
        (chat("Q", "A") | {"weight": 0}, "weight", "a loss flag"),
        (chat("Q", "A") | {"available_tools": [WEATHER]}, "available_tools", "tools or a call"),
        ({"messages": [Q, A | {"should_train": False}]}, "messages.should_train", "a loss flag"),
        ({"messages": [Q, A | {"tool_uses": [OSLO]}]}, "messages.tool_uses", "tools or a call"),
        ({"messages": [Q | {"images": ["a.png"]}, A]}, "messages.images", "a picture"),
    ],
)
def test_a_key_that_could_change_the_sample_stops_the_job_until_it_is_ignored(tmp_path, record, key, looks):
    path = save(tmp_path / "a.jsonl", [record])
    with pytest.raises(ConfigError, match=rf"a.jsonl, line 1: '{key}' looks like {looks}.*--ignore {key}\."):
        convert(path, tmp_path / "out", on_error="skip")
    assert not convert(path, tmp_path / "out", ignore=key).manifest.info["unused_columns"]


def test_metadata_is_reported_with_its_count_and_an_example_and_never_stops(tmp_path):
    metadata = {
        "source": "web",
        "prompt_id": "p1",
        "response_length": 7,
        "num_images": 0,
        "images": [],
        "label": "maths",
        "model": "m",
        "score": 0.5,
        "prompt": "Q",
        "output_tokens": 3,
        "category": "c",
        "loss": 1.25,
        "url": "u",
        "user": "account-7",
        "test_result": "passed",
        "weight": 1,
    }
    records = [{"messages": [Q | {"time": "noon"}, A]} | metadata, chat("Q", "A") | {"source": "book"}]
    result = convert(save(tmp_path / "a.jsonl", records), tmp_path / "out")
    assert result.manifest.info["unused_columns"] == dict.fromkeys([*metadata, "messages.time"], 1) | {
        "source": 2
    }
    lines = list(summary_lines(result, "out"))
    assert "unused   'source' in 2 of 2 records, such as 'web'" in lines
    assert "unused   'messages.time' in 1 of 2 records, such as 'noon'" in lines
    with (
        pytest.warns(UserWarning, match="Unused: 'url' in 1 of 1"),
        ShardWriter(tmp_path / "own", "bytes") as writer,
    ):
        writer.write({"text": "T", "url": "u"})


@pytest.mark.parametrize(
    "record",
    [
        {"dialog": [Q, A]},
        {"turns": ["Q", "A"]},
        {"body": {"messages": [Q, A]}},
        {"question": "Q", "answer": ["A", "B"]},
        chat("Q") | {"replies": ["A", "B"]},
        {"question": "Q", "answer": "B", "solution": "A"},
        chat("Q", "A") | {"is_good": True},
        chat("Q", "B") | {"model_response": "A"},
        {"text": "Q", "response": "A"},
    ],
)
def test_the_first_hint_leads_to_the_right_sample(record):
    assert labelled(record, columns=hinted(record)) == labelled(chat("Q", "A"))


def test_the_hint_for_a_further_prompt_leads_to_the_right_sample():
    for record, expected in [
        ({"text": "A", "prompt": "Q 1"}, chat("Q 1", "A")),
        ({"question": "Q", "answer": "A", "gold_context": "C 1"}, chat("Q\n\nC 1", "A")),
        (chat("Q", "A") | {"task_prompt": "S 1"}, {"messages": [say("system", "S 1"), Q, A]}),
    ]:
        assert labelled(record, columns=hinted(record)) == labelled(expected)


def hinted(record):
    """The first mapping that the record's error suggests."""
    with pytest.raises((InputError, ConfigError), match="--map") as raised:
        example_of(record)
    flags = re.search(r"(--map \w+=[\w.]*\w ?)+", str(raised.value))[0]
    return dict(re.findall(r"(\w+)=(\S+)", flags))


def test_keys_beside_a_mapped_inner_one_are_judged_too():
    with pytest.raises(ConfigError, match=r"--map tools=body\.tools"):
        example_of({"body": AGENT}, columns={"messages": "body.messages"})
    assert labelled(
        {"body": AGENT}, columns={"messages": "body.messages", "tools": "body.tools"}
    ) == labelled(AGENT)


def test_each_turn_is_a_sample_that_keeps_its_own_reasoning(tmp_path, qwen):
    first, second = (say("assistant", text, reasoning_content=f"why {text}") for text in "BA")
    path = save(tmp_path / "a.jsonl", [{"messages": [Q, first, Q, untrained("C"), Q, second, Q]}])
    result = convert(path, tmp_path / "each", qwen, train_on="each")
    batch = PackedLoader(make_config(tmp_path / "each", 1024)).peek()
    samples = {
        key: shown({"input_ids": row["input_ids"].numpy(), "loss_mask": (row["labels"] >= 0).numpy()}, qwen)
        for key, row in zip(batch.keys, batch.samples().unbind(0), strict=True)
    }
    assert samples == {
        "1-000000001#1": labelled({"messages": [Q, first]}, qwen),
        "1-000000001#2": labelled(
            {"messages": [Q, first, Q, untrained("C"), Q, second]}, qwen, train_on="last"
        ),
    }
    assert "«<think>\nwhy B" in samples["1-000000001#1"] and "why B" not in samples["1-000000001#2"]
    assert "left out reasoning" not in str(result.manifest.info["notes"])


@pytest.fixture
def quiz():
    @register_shape("quiz", ["Ask", "key"], optional=["hint"])
    def read(record):
        if record["key"] == "?":
            raise ValueError("it has no key")
        return chat(record["Ask"] + record.get("hint", ""), record["key"])

    yield
    del CUSTOM_SHAPES["quiz"]


def test_a_registered_shape_is_read_and_its_other_keys_are_judged(tmp_path, quiz):
    path = save(tmp_path / "a.csv", "ask,key,hint,level\nQ,A,!,3\nQ,?,,1\n")
    info = convert(path, tmp_path / "out", on_error="skip").manifest.info
    assert (info["shapes"], info["rejected"], info["unused_columns"]) == ({"quiz": 1}, 1, {"level": 1})
    assert str(show_samples(tmp_path / "out")[0]) == "<|user|>Q!<|end|><|assistant|>[[A<|end|>]]"
    with pytest.raises(ConfigError, match="'image' looks like a picture"):
        example_of({"ask": "Q", "key": "A", "image": "a.png"})
    with pytest.raises(ConfigError, match="--shapes names 'no_such_module'"):
        example_of({}, shapes="no_such_module")


def test_masks_and_positions_are_read_from_the_cells_of_a_table(tmp_path):
    path = save(
        tmp_path / "a.csv", 'input_ids,action_mask,position_ids\n"[1,2,3,4]","[0,1,0,1]","[0,1,0,1]"\n'
    )
    manifest = convert(path, tmp_path / "out").manifest
    assert (manifest.samples, manifest.loss_tokens) == (2, 2)


def test_a_models_media_inputs_beside_token_ids_stop_the_job():
    with pytest.raises(ConfigError, match=r"'input_features' looks like a picture or other media"):
        encode({"input_ids": [1, 2], "input_features": [[0.5]]})
