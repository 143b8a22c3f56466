"""The ``lightning-unlearn`` command."""

from lightning_unlearn.cli.app import app, main

__all__ = ["app", "main"]
