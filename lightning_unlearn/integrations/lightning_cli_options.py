"""The options of ``UnlearnCLI``'s own subcommands."""

from typing import Any, Literal

from jsonargparse import ActionYesNo
from lightning.pytorch.cli import LightningArgumentParser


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


def add_unlearn_options(parser: LightningArgumentParser) -> None:
    _add_id_options(parser, "to erase")
    _add(parser, "method", "A method's name. By default the exact one that the lineage allows.")
    _add(parser, "method_args", "Its settings, as in --method_args.lr=0.01.", type=dict[str, Any])
    unknown = "'record' goes on past ids that the store never saw, and bars them."
    _add(parser, "unknown", unknown, type=Literal["raise", "record"], default="raise")
    _add(parser, "dry_run", "Show the plan, and change nothing.", type=bool)
    _add(parser, "purge", "Delete your own tainted checkpoints too.", type=bool)
    _add(parser, "purge_remote", "Delete the recorded copies at URLs and in MLflow.", type=bool)


def add_verify_options(parser: LightningArgumentParser) -> None:
    _add(parser, "receipt", "A receipt's JSON file.", required=True)
    _add(parser, "store", "By default the one that holds the receipt, else the callback's.")
    _add(parser, "public_key", "The signer that you expect. Without it the signer is unchecked.")
    _add_id_options(parser, "that the receipt should cover")
    _add(parser, "stages", "Replay this many stages, drawn by lot, instead of all.", type=int)
    _add(parser, "replay_seed", "Your own seed for that draw. By default it is random.", type=int)
    required = "Exit with 1 if these checks were not run, such as signer and replay."
    _add(parser, "require", required, metavar="CHECK", nargs="+", action="extend")


def add_shared_options(parser: LightningArgumentParser) -> None:
    _add(parser, "waive", "Checks to overrule: settings, rows, starting_state.", nargs="+")
    _add(parser, "json", "Print one JSON object, for programs.", type=bool)
    unused = "Accepted because fit saves it. Weights come from the store."
    _add(parser, "ckpt_path", unused, type=str | None)
    _add(parser, "weights_only", unused, type=bool | None)
