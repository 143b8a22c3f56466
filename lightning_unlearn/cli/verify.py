"""``verify``: check a receipt or a certificate."""

from pathlib import Path
from typing import Annotated, Any

import typer

from lightning_unlearn.cli import yolo
from lightning_unlearn.cli.id_options import IdOptions
from lightning_unlearn.cli.option_groups import with_option_groups
from lightning_unlearn.cli.output import (
    CHECK_FAILED,
    JsonOption,
    print_answer,
)
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store.id_files import NamedIds

app = typer.Typer()


@app.command()
@with_option_groups
def verify(
    receipt: Annotated[Path, typer.Argument(help="A receipt's or a certificate's JSON file.")],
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
    ids: Annotated[
        list[str] | None,
        typer.Option("--id", metavar="ID", help="A sample that it should cover. May be repeated."),
    ] = None,
    *,
    listed: IdOptions,
    require: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CHECK",
            help="Exit with 1 if this check was not run, such as signer, or batches for an exact "
            "result. May be repeated.",
        ),
    ] = None,
    replay: Annotated[
        bool, typer.Option("--replay", help="Train a YOLO receipt's models again, and compare.")
    ] = False,
    start: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="For --replay: your own copy of the pretrained weights."),
    ] = None,
    device: yolo.Device = None,
    as_json: JsonOption = False,
) -> None:
    """Check a receipt's signature and, with its store, the records behind it.

    Each check is reported as passed, failed, inconclusive or not run. The exit status is 1 if one
    failed or was inconclusive. Unless the model is YOLO's, replaying the training needs your module
    and data: use verify() in Python, or the verify subcommand of UnlearnCLI.

    A receipt names nobody. To check whom it covers, give their ids or subjects. A certificate
    needs no store: give --public-key, and the --id or --subject that it should be for.
    """
    from lightning_unlearn import audit

    chosen = listed.read(ids) if ids or listed.given else NamedIds()
    checks: dict[str, Any] = {"public_key": public_key, "require": require or ()}
    checks |= {"ids": chosen.ids, "subjects": chosen.subjects}
    if replay:
        checks["require"] = [*checks["require"], "replay"]
        verification = yolo.replay(receipt, store, start=start, device=device, **checks)
    elif start or device:
        raise UnlearnError("--start and --device are for a replay. Add --replay.")
    else:
        verification = audit.verify(receipt, store=store, **checks)
    print_answer(verification.to_dict(), verification, as_json=as_json)
    if not verification.ok:
        raise typer.Exit(CHECK_FAILED)
