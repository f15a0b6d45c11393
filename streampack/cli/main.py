"""The `streampack` command. Each command imports what is heavy only when it runs."""

import sys

import typer

from streampack import __version__
from streampack.base.console import say
from streampack.cli.cache import cache
from streampack.cli.demo.command import demo
from streampack.cli.find import find
from streampack.cli.help import CommandList, GroupedCommand
from streampack.cli.index import index
from streampack.cli.inspect import inspect
from streampack.cli.plan import plan
from streampack.cli.schema import schema
from streampack.cli.serve import serve
from streampack.cli.verify import verify
from streampack.cli.write import merge, prepare, write
from streampack.errors import StreampackError, spelling

app = typer.Typer(
    cls=CommandList,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for command in (demo, write, merge, prepare, cache, index, verify, plan, inspect, find, serve, schema):
    takes_config = command in (prepare, plan, inspect, find, serve)  # their errors name its keys, not flags
    app.command(cls=GroupedCommand)(command if takes_config else spelling("command")(command))


@app.callback(invoke_without_command=True)
def _root(version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
    """Write, check, inspect and serve packed training data."""
    if version:
        say(__version__)
        raise typer.Exit


def main(arguments: list[str] | None = None) -> None:
    """Run a command. An error is one message and exit status 1."""
    try:
        app(arguments, prog_name="streampack")
    except (StreampackError, OSError) as error:
        say(f"error: {error}", stderr=True)
        sys.exit(1)
