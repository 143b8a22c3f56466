"""The options of the commands that can purge."""

from typing import Annotated

import typer

PurgeRemoteOption = Annotated[
    bool,
    typer.Option("--purge-remote", help="Delete the recorded copies at URLs and in MLflow."),
]
