"""A LightningCLI with the subcommands ``unlearn`` and ``verify``."""

import dataclasses
import json
import sys
from functools import partial
from types import MethodType
from typing import Any, Literal

import yaml
from jsonargparse import ActionYesNo, Namespace
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, instantiate_class

from lightning_unlearn.audit import Verification, verify
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.loop import UnlearnLoop
from lightning_unlearn.methods import Method, resolve_method
from lightning_unlearn.requests import UnlearnResult
from lightning_unlearn.requests.plain import plain
from lightning_unlearn.store import Store
from lightning_unlearn.store.id_files.selection import Selection, select
from lightning_unlearn.training.patching import patched
from lightning_unlearn.training.tracking import tracking_of

_OURS = {
    "unlearn": "Removes samples from the model that a saved config.yaml describes.",
    "verify": "Checks a receipt, and replays the training behind it bit for bit.",
}


class UnlearnCLI(LightningCLI):
    """Use it in place of ``LightningCLI``, with one of our callbacks in ``trainer.callbacks``.

    Both new subcommands take the ``config.yaml`` that ``fit`` saved::

        python train.py unlearn --config config.yaml --ids_file requests.csv --column id
        python train.py verify --config config.yaml --receipt request-1-1.json

    They exit with 1 if a check failed or a target was missed, and with 2 on bad input.

    Attributes:
        result: The ``UnlearnResult`` or ``Verification`` of those subcommands.
    """

    result: UnlearnResult | Verification | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().__init__(*args, **kwargs)
        except UnlearnError as error:
            print(f"Error: {error}", file=sys.stderr)
            if self._get(getattr(self, "config", Namespace()), "json"):
                print(json.dumps({"error": str(error)}))
            raise SystemExit(2) from error

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return LightningCLI.subcommands() | {name: set() for name in _OURS}

    def unlearn(self, options: Namespace) -> UnlearnResult:
        tracking = tracking_of(self.trainer, self.model)
        if tracking is None:
            raise UnlearnError(
                "trainer.callbacks has no LineageCallback or SISACallback, so no lineage is known. "
                "Pass --config with the config.yaml of a fit that had one."
            )
        chosen = _select(tracking.open(self.trainer), options)
        return UnlearnLoop(self.trainer).run(
            chosen.ids,
            subjects=chosen.subjects,
            method=_method(options.method, options.method_args),
            model=self.model,
            datamodule=self.datamodule,
            unknown=options.unknown,
            dry_run=options.dry_run,
            purge=options.purge,
            waive=_listed(options.waive),
        )

    def verify(self, options: Namespace) -> Verification:
        is_asked = options.ids or options.subjects or options.ids_file or options.subjects_file
        chosen = _select(None, options) if is_asked else Selection()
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

    def _add_subcommands(self, parser: LightningArgumentParser, **kwargs: Any) -> None:
        # Lightning takes each subcommand's options from the Trainer's method of that name.
        theirs = {name: skip for name, skip in self.subcommands().items() if name not in _OURS}
        with patched(self, subcommands=lambda: theirs):
            super()._add_subcommands(parser, **kwargs)
        assert parser._subcommands_action is not None
        for name, description in _OURS.items():
            subparser = self.init_parser(**{"description": description, **kwargs.get(name, {})})
            (_add_unlearn_options if name == "unlearn" else _add_verify_options)(subparser)
            _add_shared_options(subparser)
            self._add_arguments(subparser)
            self._subcommand_parsers[name] = subparser
            parser._subcommands_action.add_subcommand(name, subparser, help=description)

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        if self.subcommand in _OURS:
            # A saved config would hold the erased ids in clear text.
            self.save_config_callback = None
        return super().instantiate_trainer(**kwargs)

    def _run_subcommand(self, subcommand: str) -> None:
        if subcommand not in _OURS:
            super()._run_subcommand(subcommand)
            return
        options = self.config[subcommand]
        getattr(self, f"before_{subcommand}", lambda: None)()
        self.result = result = getattr(self, subcommand)(options)
        getattr(self, f"after_{subcommand}", lambda: None)()
        print(json.dumps(_as_dict(result), indent=2, default=str) if options.json else result)
        if not result.ok if subcommand == "verify" else result.status == "target_missed":
            raise SystemExit(1)

    def _add_configure_optimizers_method_to_model(self, subcommand: str | None) -> None:
        """Lightning builds ``--optimizer`` once, but every shard and replay needs a new one."""
        before = vars(self.model).get("configure_optimizers")
        super()._add_configure_optimizers_method_to_model(subcommand)
        if vars(self.model).get("configure_optimizers") is not before:
            parser = self._parser(subcommand)
            inits = map(self._automatic, (parser._optimizers, parser._lr_schedulers))
            build = partial(_build_optimizers, self.configure_optimizers, *inits)
            build.__code__ = _build_optimizers.__code__  # type: ignore[attr-defined]
            self.model.configure_optimizers = MethodType(build, self.model)

    def _automatic(self, register: dict[str, tuple[Any, str]]) -> Any:
        for key, (kind, link) in register.items():
            if link == "AUTOMATIC":
                init = self._get(self.config_init, key)
                if isinstance(kind, tuple):
                    return init
                path = f"{kind.__module__}.{kind.__name__}"
                return {"class_path": path, "init_args": init.as_dict() if init else {}}
        return None


def _build_optimizers(configure: Any, optimizer: Any, scheduler: Any, module: Any) -> Any:
    built = instantiate_class(module.parameters(), optimizer)
    return configure(module, built, instantiate_class(built, scheduler) if scheduler else None)


def _add(parser: LightningArgumentParser, name: str, text: str, **options: Any) -> None:
    """LightningCLI spells options with underscores, and our own command with hyphens."""
    spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
    if options.get("type") is bool:
        options = {"type": bool, "nargs": "?", "const": True, "default": False}
    parser.add_argument(*spellings, help=text, **options)


def _add_id_options(parser: LightningArgumentParser, purpose: str) -> None:
    # Without a type, values stay text. Read as YAML, 007 would become 7.
    several = {"nargs": "+", "action": "extend"}
    _add(parser, "ids", f"Samples {purpose}.", metavar="ID", **several)
    _add(parser, "subjects", f"People or sources {purpose}.", metavar="SUBJECT", **several)
    _add(parser, "ids_file", "Ids as text, CSV, JSON or xlsx.", metavar="FILE", **several)
    _add(parser, "subjects_file", "Subjects, likewise.", metavar="FILE", **several)
    _add(parser, "column", "The files' column, by name or number from 1.")
    _add(parser, "sheet", "The sheet of a workbook.")
    parser.add_argument(
        "--header",
        action=ActionYesNo(no_prefix="no-"),
        default=None,
        help="Whether the files have a header. By default one is recognised by its words.",
    )


def _add_unlearn_options(parser: LightningArgumentParser) -> None:
    _add_id_options(parser, "to erase")
    _add(parser, "method", "A method's name. By default the exact one that the lineage allows.")
    _add(parser, "method_args", "Its settings, as in --method_args.lr=0.01.", type=dict[str, Any])
    unknown = "'record' goes on past ids that the store never saw, and bars them."
    _add(parser, "unknown", unknown, type=Literal["raise", "record"], default="raise")
    _add(parser, "dry_run", "Show the plan, and change nothing.", type=bool)
    _add(parser, "purge", "Delete your own tainted checkpoints too.", type=bool)


def _add_verify_options(parser: LightningArgumentParser) -> None:
    _add(parser, "receipt", "A receipt's JSON file.", required=True)
    _add(parser, "store", "By default the one that holds the receipt, else the callback's.")
    _add(parser, "public_key", "The signer that you expect. Without it the signer is unchecked.")
    _add_id_options(parser, "that the receipt should cover")
    _add(parser, "stages", "Replay this many stages, drawn by lot, instead of all.", type=int)
    _add(parser, "replay_seed", "Your own seed for that draw. By default it is random.", type=int)
    required = "Exit with 1 if these checks were not run, such as signer and replay."
    _add(parser, "require", required, metavar="CHECK", nargs="+", action="extend")


def _add_shared_options(parser: LightningArgumentParser) -> None:
    _add(parser, "waive", "Checks to overrule: settings, rows, starting_state.", nargs="+")
    _add(parser, "json", "Print one JSON object, for programs.", type=bool)
    unused = "Accepted because fit saves it. Weights come from the store."
    _add(parser, "ckpt_path", unused, type=str | None)
    _add(parser, "weights_only", unused, type=bool | None)


def _select(store: Store | None, options: Namespace) -> Selection:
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
