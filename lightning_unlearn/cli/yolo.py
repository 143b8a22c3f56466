"""``yolo``: dataset versions, imported runs, traces and requests for Ultralytics models."""

import sys
from contextlib import AbstractContextManager, redirect_stdout
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lightning_unlearn.cli import id_options
from lightning_unlearn.cli.output import (
    CHECK_FAILED,
    DEFAULT_STORE,
    JsonOption,
    StoreOption,
    print_answer,
    print_json,
    print_note,
    print_table,
)
from lightning_unlearn.cli.purge_options import PurgeRemoteOption
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store import Store

if TYPE_CHECKING:
    from lightning_unlearn.audit import Verification
    from lightning_unlearn.integrations.yolo import Version, YOLOProject

app = typer.Typer(
    name="yolo", help="Erase images from Ultralytics datasets and models.", no_args_is_help=True
)


def _flag(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


Images = Annotated[
    list[str] | None,
    typer.Argument(metavar="[IMAGE]...", help="Paths, file names or content hashes."),
]
ImagesFile = Annotated[
    list[Path] | None,
    typer.Option("--images-file", metavar="FILE", help="A list of images: text, CSV, JSON, xlsx."),
]
Roots = Annotated[
    list[Path] | None,
    typer.Option("--root", metavar="DIR", help="A further folder that the dataset may lead to."),
]
Unrelated = Annotated[
    list[str] | None,
    typer.Option(
        "--unrelated",
        metavar="IMAGE",
        help="An image that only shares an erased upload's name. May be repeated.",
    ),
]
RetrainUnknown = Annotated[
    bool, _flag("--retrain-unknown", "Also retrain YOLO models whose verdict is unknown.")
]
Device = Annotated[str | None, typer.Option(help="In place of each YOLO model's own device.")]


@app.command()
def version(
    data: Annotated[
        Path | None, typer.Argument(help="A data.yaml, NDJSON file or classification folder.")
    ] = None,
    check: Annotated[
        str | None, typer.Option(metavar="VERSION", help="Hash its files again; 1 if any differs.")
    ] = None,
    compare: Annotated[
        tuple[str, str] | None, typer.Option(metavar="OLD NEW", help="Show what changed.")
    ] = None,
    drop_erased: Annotated[bool, _flag("--drop-erased", "Leave erased images out.")] = False,
    skip: Annotated[bool, _flag("--skip-unreadable", "Leave missing or corrupt ones out.")] = False,
    link: Annotated[bool, _flag("--link", "Hard-link the images, and copy none.")] = False,
    unrelated: Unrelated = None,
    roots: Roots = None,
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Make a version of DATA. Without DATA, list the versions and their models."""
    if sum(choice is not None for choice in (data, check, compare)) > 1:
        raise UnlearnError("DATA, --check and --compare are separate jobs. Give one of them.")
    project = _open(store, roots=roots or (), link=link, create=data is not None)
    if check is not None:
        faults = project.get_version(check).check()
        _answer({"faults": faults}, faults or [f"{check} matches its manifest."], as_json)
        raise typer.Exit(CHECK_FAILED if faults else 0)
    if compare:
        old, new = map(project.get_version, compare)
        changes = asdict(old.compare(new))
        lines = [
            f"{kind}: {image['split']} {image['name'] or image['hash']}"
            for kind in ("added", "removed", "relabelled", "moved")
            for image in changes[kind]
        ]
        lines += ["settings changed"] if changes["settings_changed"] else []
        _answer(changes, lines or ["No difference."], as_json)
    elif data is not None:
        with _chatter_to_stderr():
            made = project.version(
                data,
                unreadable="skip" if skip else "raise",
                drop_erased=drop_erased,
                unrelated=unrelated or (),
            )
        line = f"{made.name}: {_sizes(made)}. Train with data={made.data_yaml}"
        _answer(_describe(project, made) | {"data_yaml": made.data_yaml}, [line], as_json)
    elif as_json:
        print_json({"versions": [_describe(project, each) for each in project.versions()]})
    else:
        rows = (
            [v.name, v.parent, _sizes(v), ", ".join(m.name for m in project.models(v)) or None]
            for v in project.versions()
        )
        print_table(["VERSION", "CUT FROM", "IMAGES", "MODELS"], rows)


@app.command("import")
def import_runs(
    runs: Annotated[list[Path], typer.Argument(help="Run folders, or .pt files.")],
    name: Annotated[str | None, typer.Option(help="By default, the run's folder.")] = None,
    data: Annotated[Path | None, typer.Option(help="The dataset, if it has moved.")] = None,
    start: Annotated[
        Path | None, typer.Option(help="The .pt that it started from, or a .yaml for none.")
    ] = None,
    roots: Roots = None,
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Record runs from before tracking. No code in their files is run."""
    if name and len(runs) > 1:
        raise UnlearnError(f"--name {name!r} cannot name {len(runs)} runs. Import each by itself.")
    project = _open(store, roots=roots or (), create=True)
    with _chatter_to_stderr():
        models = [project.import_run(run, name, data=data, start=start) for run in runs]
    lines = [f"{model.name} on {model.version}: {model.inferred or 'tracked'}" for model in models]
    _answer({"models": [asdict(model) for model in models]}, lines, as_json)


@app.command()
def trace(
    images: Images = None,
    subjects: id_options.SubjectOption = None,
    images_file: ImagesFile = None,
    subjects_file: id_options.SubjectsFileOption = None,
    column: id_options.ColumnOption = None,
    sheet: id_options.SheetOption = None,
    header: id_options.HeaderOption = None,
    lookalikes: Annotated[
        bool, typer.Option(help="Search for resized and re-encoded copies.")
    ] = True,
    check: Annotated[bool, _flag("--check", "Exit with 1 unless every verdict is clean.")] = False,
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Show which versions hold these images, and which models saw them."""
    project, named = _open(store), partial(_named, column=column, sheet=sheet, header=header)
    images, subjects = named(images, images_file), named(subjects, subjects_file)
    if (images_file or subjects_file) and not (images or subjects):
        empty = dict.fromkeys(("exposures", "images", "lookalikes", "unknown"), ())
        print_answer(
            {**empty, "hashes": {}, "doubtful": {}}, id_options.NOTHING_TO_DO, as_json=as_json
        )
        return
    found = project.trace(images, subjects=subjects, lookalikes=lookalikes)
    answer = {
        "exposures": [vars(exposure) for exposure in found],
        "images": [vars(image) for image in found.images],
        "lookalikes": [vars(match) for match in found.lookalikes],
        "hashes": found.hashes,
        "unknown": found.unknown,
        "doubtful": found.doubtful,
    }
    _answer(answer, [str(found)], as_json)
    if check and (found.unknown or found.doubtful or any(e.verdict != "clean" for e in found)):
        raise typer.Exit(CHECK_FAILED)


@app.command()
def unlearn(
    images: Images = None,
    subjects: id_options.SubjectOption = None,
    images_file: ImagesFile = None,
    subjects_file: id_options.SubjectsFileOption = None,
    column: id_options.ColumnOption = None,
    sheet: id_options.SheetOption = None,
    header: id_options.HeaderOption = None,
    dry_run: Annotated[bool, _flag("--dry-run", "Show the plan, and change nothing.")] = False,
    purge: Annotated[bool, _flag("--purge", "Delete the leftovers, in the source too.")] = False,
    purge_remote: PurgeRemoteOption = False,
    record: Annotated[bool, _flag("--record-unknown", "Bar images that no version has.")] = False,
    unrelated: Unrelated = None,
    retrain_unknown: RetrainUnknown = False,
    device: Device = None,
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Cut a version without these images, and retrain every model that they reached."""
    project, named = _open(store), partial(_named, column=column, sheet=sheet, header=header)
    images, subjects = named(images, images_file), named(subjects, subjects_file)
    if (images_file or subjects_file) and not (images or subjects):
        print_answer({"status": "nothing_to_do"}, id_options.NOTHING_TO_DO, as_json=as_json)
        return
    with _chatter_to_stderr():
        result = project.unlearn(
            images,
            subjects=subjects,
            dry_run=dry_run,
            purge=purge,
            purge_remote=purge_remote,
            unknown="record" if record else "raise",
            unrelated=unrelated or (),
            retrain_unknown=retrain_unknown,
            device=device,
        )
    answer = vars(result) | {
        "version": result.version.name if result.version else None,
        "data_yaml": result.version.data_yaml if result.version else None,
        "versions": {old: new.name if new else None for old, new in result.versions.items()},
        "lookalikes": [vars(match) for match in result.lookalikes],
    }
    lines = [str(result)]
    if dry_run and result.leftovers:
        lines += ["\nEvery leftover:", *(f"  {path}" for path in result.leftovers)]
    _answer(answer, lines, as_json)


def project_in(store: Path | Store) -> "YOLOProject | None":
    """For the commands that take any store."""
    entries = (store if isinstance(store, Store) else Store(store)).records.others
    return _open(store) if any(entry.kind == "yolo.version" for entry in entries) else None


def replay(receipt: Path, store: Path | None, **options: Any) -> "Verification":
    """What ``verify --replay`` does."""
    if (project := project_in(store or receipt.absolute().parent.parent)) is None:
        raise UnlearnError(
            "--replay is for YOLO models, and the store has none. Other models need your module "
            "and data: use verify() in Python, or the verify subcommand of UnlearnCLI."
        )
    with _chatter_to_stderr():
        return project.verify(receipt, **options)


def _chatter_to_stderr() -> AbstractContextManager[object]:
    """Ultralytics greets and shows progress on standard output, which is for the answer alone."""
    return redirect_stdout(sys.stderr)


def _open(store: Path | Store, *, create: bool = False, **options: Any) -> "YOLOProject":
    from lightning_unlearn.integrations.yolo import YOLOProject

    return YOLOProject(store, create=create, progress=True, **options)


def _named(given: list[str] | None, files: list[Path] | None, **table: Any) -> list[str]:
    from lightning_unlearn.store.id_files import read_id_file

    named = list(given or ())
    for file in files or ():
        listed = read_id_file(file, allow_empty=True, **table)
        named += listed.values
        for note in listed.notes:
            print_note(note)
    return named


def _answer(answer: dict[str, Any], lines: list[str], as_json: bool) -> None:
    print_answer(answer, "\n".join(lines), as_json=as_json)


def _sizes(version: "Version") -> str:
    sizes = ", ".join(f"{count:,} {split}" for split, count in version.splits.items())
    return f"{sizes} (first phase)" if version.first_phase else sizes


def _describe(project: "YOLOProject", version: "Version") -> dict[str, Any]:
    names = ("name", "digest", "created", "splits", "parent", "first_phase")
    facts = {name: getattr(version, name) for name in names}
    return facts | {"models": [model.name for model in project.models(version)]}
