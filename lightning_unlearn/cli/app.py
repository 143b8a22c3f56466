"""The command's entry point: its list of subcommands and its handling of errors."""

from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from lightning_unlearn._version import __version__
from lightning_unlearn.cli.output import BAD_INPUT, print_error
from lightning_unlearn.errors import UnlearnError

# Each module has a typer.Typer called `app`, and imports torch only inside its commands.
_MODULES = (
    "status",
    "queue",
    "serve",
    "trace",
    "verify",
    "check",
    "compare",
    "plan",
    "report",
    "manage",
    "yolo",
    "mpu",
)


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (UnlearnError, OSError) as error:
            print_error(str(error), as_json=ctx.meta.get("json", False))
            raise typer.Exit(BAD_INPUT) from error


app = typer.Typer(
    name="lightning-unlearn",
    cls=_Commands,
    no_args_is_help=True,
    add_completion=False,
    # A traceback with local variables would print ids and keys.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"lightning-unlearn {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Take erasure requests, serve them, and verify receipts and certificates.

    Exit status: 0 fine, 1 a check failed or a request still waits, 2 bad input.
    """


for _name in _MODULES:
    app.add_typer(import_module(f"lightning_unlearn.cli.{_name}").app)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the ``lightning-unlearn`` command.

    Args:
        arguments: The words after the command's name. By default, those of this process.

    Raises:
        SystemExit: Always. Its status is 0 if all is fine, 1 if a check failed, 2 for bad input.
    """
    app(arguments, prog_name="lightning-unlearn")
