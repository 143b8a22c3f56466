"""A LightningCLI with the subcommands ``unlearn`` and ``verify``."""

import dataclasses
import json
import sys
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lightning_unlearn._learners.tracker import tracker_of
from lightning_unlearn._lightning.internals import ExtensibleCLI
from lightning_unlearn.audit import Verification, verify
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.integrations.lightning_cli_options import (
    add_shared_options,
    add_unlearn_options,
    add_verify_options,
)
from lightning_unlearn.loop import UnlearnLoop
from lightning_unlearn.methods import Method, resolve_method
from lightning_unlearn.requests import UnlearnResult
from lightning_unlearn.requests.plain import plain
from lightning_unlearn.store import Store
from lightning_unlearn.store.id_files.selection import NamedIds, select

_OURS = {
    "unlearn": "Removes samples from the model that a saved config.yaml describes.",
    "verify": "Checks a receipt, and replays the training behind it bit for bit.",
}


class UnlearnCLI(ExtensibleCLI):
    """Use it in place of ``LightningCLI``, with one of our callbacks in ``trainer.callbacks``.

    Both new subcommands take the ``config.yaml`` that ``fit`` saved::

        python train.py unlearn --config config.yaml --ids_file requests.csv --column id
        python train.py verify --config config.yaml --receipt request-1-1.json

    They exit with 1 if a check failed or a target was missed, and with 2 on bad input.

    Attributes:
        result: The ``UnlearnResult`` or ``Verification`` of those subcommands.
    """

    own_subcommands = _OURS
    result: UnlearnResult | Verification | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().__init__(*args, **kwargs)
        except UnlearnError as error:
            print(f"Error: {error}", file=sys.stderr)
            if self.configured("json"):
                print(json.dumps({"error": str(error)}))
            raise SystemExit(2) from error

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return LightningCLI.subcommands() | {name: set() for name in _OURS}

    def unlearn(self, options: Namespace) -> UnlearnResult:
        """Serve the request that the ``unlearn`` subcommand's options describe.

        Args:
            options: The subcommand's parsed options.

        Returns:
            What ``trainer.unlearn`` returns.

        Raises:
            UnlearnError: If the Trainer has none of our callbacks, or the request is refused.
        """
        tracker = tracker_of(self.trainer, self.model)
        if tracker is None:
            raise UnlearnError(
                "trainer.callbacks has no LineageCallback or SISACallback, so no lineage is known. "
                "Pass --config with the config.yaml of a fit that had one."
            )
        chosen = _select(tracker.open(self.trainer), options)
        return UnlearnLoop(self.trainer).run(
            chosen.ids,
            subjects=chosen.subjects,
            method=_method(options.method, options.method_args),
            model=self.model,
            datamodule=self.datamodule,
            unknown=options.unknown,
            dry_run=options.dry_run,
            purge=options.purge,
            purge_remote=options.purge_remote,
            waive=_listed(options.waive),
        )

    def verify(self, options: Namespace) -> Verification:
        """Check the receipt that the ``verify`` subcommand names, and replay its training.

        Args:
            options: The subcommand's parsed options.

        Returns:
            Each check with its outcome.

        Raises:
            UnlearnError: If the receipt or a file of ids cannot be read.
        """
        is_asked = options.ids or options.subjects or options.ids_file or options.subjects_file
        chosen = _select(None, options) if is_asked else NamedIds()
        return verify(
            options.receipt,
            store=options.store,
            public_key=options.public_key,
            ids=chosen.ids,
            subjects=chosen.subjects,
            trainer=self.trainer,
            model=self.model,
            datamodule=self.datamodule,
            stages=options.stages,
            seed=options.replay_seed,
            require=_listed(options.require),
            waive=_listed(options.waive),
        )

    def add_own_options(self, subcommand: str, parser: LightningArgumentParser) -> None:
        """Add the options of ``unlearn`` or ``verify`` to that subcommand's parser."""
        (add_unlearn_options if subcommand == "unlearn" else add_verify_options)(parser)
        add_shared_options(parser)

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        if self.subcommand in _OURS:
            # A saved config would hold the erased ids in clear text.
            self.save_config_callback = None
        return super().instantiate_trainer(**kwargs)

    def run_own_subcommand(self, subcommand: str) -> None:
        """Run ``unlearn`` or ``verify`` between its hooks, and print the result.

        Raises:
            SystemExit: With status 1, if a check failed or a target was missed.
        """
        options = self.config[subcommand]
        getattr(self, f"before_{subcommand}", lambda: None)()
        self.result = result = getattr(self, subcommand)(options)
        getattr(self, f"after_{subcommand}", lambda: None)()
        print(json.dumps(_as_dict(result), indent=2, default=str) if options.json else result)
        if not result.ok if subcommand == "verify" else result.status == "target_missed":
            raise SystemExit(1)


def _select(store: Store | None, options: Namespace) -> NamedIds:
    chosen = select(
        store,
        _listed(options.ids),
        _listed(options.subjects),
        options.ids_file,
        options.subjects_file,
        column=options.column,
        sheet=options.sheet,
        header=options.header,
    )
    for note in chosen.notes:
        print(note, file=sys.stderr)
    return chosen


def _listed(values: Any) -> list[Any]:
    """Values given one by one, or in LightningCLI's way as ``[a, b]``."""
    listed: list[Any] = []
    for value in values if isinstance(values, list) else [] if values is None else [values]:
        if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
            try:
                listed += yaml.load(value, yaml.BaseLoader)
            except yaml.YAMLError as error:
                raise UnlearnError(f"{value!r} is not a list. Write it as [a, b].") from error
        else:
            listed.append(value)
    return listed


def _method(name: str | None, settings: dict[str, Any] | None) -> Method | None:
    if name is None:
        if settings:
            raise UnlearnError("--method_args has no method to apply to. Name one with --method.")
        return None
    method = resolve_method(name)
    known = [field.name for field in dataclasses.fields(method)]
    if strange := [key for key in settings or {} if key not in known]:
        raise UnlearnError(f"{name!r} has no setting {some(strange)}. It has [{some(known, 20)}].")
    return dataclasses.replace(method, **settings or {})


def _as_dict(result: UnlearnResult | Verification) -> dict[str, Any]:
    if isinstance(result, Verification):
        return result.to_dict()
    fields = {name: value for name, value in vars(result).items() if name != "model"}
    return fields | {name: plain(fields[name]) for name in ("metrics", "details")}
