import shlex

import pytest
import typer.main

from streampack.cli.help import EXAMPLES, GROUPS
from streampack.cli.main import app, main

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_help_groups_the_flags_and_ends_with_examples_that_parse(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    text, command = capsys.readouterr().out, COMMANDS[name]
    assert all(f"\n{title}:\n  --" in text for title in GROUPS.get(name, ()))
    assert all(each.opts[0] in text for each in command.params if each.param_type_name == "option")
    assert text.partition("\nOptions:\n")[2].count("\n  --") <= 3
    assert text.endswith(f"  streampack {name} {EXAMPLES[name][-1]}\n")
    for example in EXAMPLES[name]:
        command.make_context(name, shlex.split(example.partition(">")[0]))


def test_the_list_of_commands_cuts_no_summary_and_ends_with_examples(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    commands, _, examples = capsys.readouterr().out.partition("\nExamples:\n")
    for name, command in COMMANDS.items():
        summary = command.help.partition(". ")[0]
        assert "".join(f"{name}{summary}".split()) in "".join(commands.split())
    assert examples and all(line.split()[1] in COMMANDS for line in examples.splitlines())
