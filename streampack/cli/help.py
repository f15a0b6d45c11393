"""What `--help` adds to the flags' own texts: their groups, and an example of each command."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

_TOKEN_FILES = "dtype eos-token-id repeated-eos vocab-size"
_WORK = "processes ray"
_READING = "split format encoding quoting text-unit"
# For each command, its groups in their order. A flag that none names comes last, under "Options".
GROUPS: dict[str, dict[str, str]] = {
    "write": {
        "Output": "out overwrite append shuffle seed compress max-shard-mb max-shard-samples",
        "Tokens and loss": "tokenizer chat-template template-var special-text allow-dropping train-on side",
        "Reading files": f"{_READING} on-error",
        "Columns": "map keep index-columns ignore shapes per-token per-sample pad-value",
        "Media": "processor picture-setting video-setting picture-root fetch-pictures pictures-first",
        "Fill in the middle": "fim-rate fim-spm-rate fim-tokens",
        "Token ids": _TOKEN_FILES,
        "Parallel work": f"{_WORK} part",
    },
    "prepare": {"Parallel work": _WORK},
    "cache": {"Removing": "remove older-than clear"},
    "index": {
        "Fields": "field per-token",
        "Columns to select by": "column columns-from encoding",
        "Token files": _TOKEN_FILES,
        "Parallel work": _WORK,
    },
    "verify": {"Token files": _TOKEN_FILES, "Parallel work": "processes"},
    "plan": {"The run": "epochs first-epoch world-size", "Parallel work": _WORK},
    "inspect": {
        "The run": "width world-size epoch step state earlier",
        "Samples": "show pick key tokenizer",
        "Output": "json html",
    },
    "find": {
        "What to find": "against duplicates tokenizer",
        "Steps": "state earlier world-size last-step",
        "Output": "out show json",
        "Reading the evaluation set": f"{_READING} ignore {_TOKEN_FILES}",
        "Parallel work": _WORK,
    },
    "serve": {
        "Address": "host port",
        "Access": "token-file no-auth tls-cert tls-key",
        "Limits": "threads max-requests max-batch-tokens max-buffer-mb client-timeout drain-timeout",
    },
}
EXAMPLES = {
    "demo": ["--out shards/demo"],
    "write": ["chats.jsonl --tokenizer Qwen/Qwen3-0.6B --out shards/chats"],
    "merge": ["shards/web --expect 64"],
    "prepare": ["train.yaml --processes 16"],
    "cache": ["--older-than 30"],
    "index": ["shards/web", "corpus.bin --dtype uint16 --eos-token-id 0"],
    "verify": ["shards/web"],
    "plan": ["train.yaml storage.plan_dir=plans --world-size 64"],
    "inspect": ["train.yaml --html report.html", "train.yaml --state checkpoint-500 --step 412 --show 2"],
    "find": [
        'train.yaml "some text" --state checkpoint-500',
        "train.yaml --against eval.jsonl --out leaked.txt",
        "train.yaml --duplicates --out copies.txt",
    ],
    "serve": ["train.yaml --port 8750"],
    "schema": ["> schema.json"],
}
FIRST_STEPS = ["demo", "inspect train.yaml", "write --help"]


def _write_examples(formatter: Any, examples: list[str]) -> None:
    with formatter.section("Example" + "s" * (len(examples) > 1)):
        for example in examples:  # never folded, so that they can be copied
            formatter.write(f"  streampack {example}\n")


class CommandList(TyperGroup):
    """The help of `streampack` itself, which ends with examples as each command's does."""

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_examples(formatter, FIRST_STEPS)


class GroupedCommand(TyperCommand):
    """Typer groups flags only in its rich layout, which would read brackets in these texts as markup."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups = GROUPS.get(self.name or "", {})
        titles = {f"--{flag}": title for title, flags in groups.items() for flag in flags.split()}
        sections: dict[str, list[tuple[str, str]]] = {
            title: [] for title in ("Arguments", *groups, "Options")
        }
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                is_argument = parameter.param_type_name == "argument"
                sections["Arguments" if is_argument else titles.get(parameter.opts[0], "Options")].append(
                    record
                )
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_examples(formatter, [f"{self.name} {example}" for example in EXAMPLES[self.name or ""]])

    def get_short_help_str(self, limit: int = 45) -> str:
        """Return the whole first sentence, so that the list of commands folds it and does not cut it."""
        return super().get_short_help_str(len(self.help or ""))
