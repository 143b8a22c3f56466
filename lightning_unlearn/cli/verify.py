"""``verify``: check a receipt."""

from pathlib import Path
from typing import Annotated

import typer

from lightning_unlearn.cli.output import CHECK_FAILED, JsonOption, print_json, print_text

app = typer.Typer()


@app.command()
def verify(
    receipt: Annotated[Path, typer.Argument(help="A receipt's JSON file.")],
    store: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The store. By default the one that holds the receipt."),
    ] = None,
    public_key: Annotated[
        str | None,
        typer.Option(
            metavar="KEY",
            help="The signer that you expect: a PEM or OpenSSH file, or ed25519:HEX. "
            "Without it the signer is unchecked.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check a receipt's signature and, with its store, the records behind it.

    Each check is reported as passed, failed, inconclusive or not run. The exit status is 1 if one
    failed or was inconclusive. Replaying the training needs your module and data: use verify() in
    Python, or the verify subcommand of UnlearnCLI.
    """
    from lightning_unlearn import audit

    verification = audit.verify(receipt, store=store, public_key=public_key)
    if as_json:
        print_json(verification.to_dict())
    else:
        print_text(verification)
    if not verification.ok:
        raise typer.Exit(CHECK_FAILED)
