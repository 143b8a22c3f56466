"""``mpu``: the server's and the client's turns in a round, each a process of its own."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lightning_unlearn.cli.id_options import NOTHING_TO_DO, IdOptions
from lightning_unlearn.cli.option_groups import with_option_groups
from lightning_unlearn.cli.output import (
    CHECK_FAILED,
    DEFAULT_STORE,
    JsonOption,
    StoreOption,
    print_answer,
)
from lightning_unlearn.cli.purge_options import PurgeRemoteOption
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store import Store
from lightning_unlearn.store.id_files import NamedIds

if TYPE_CHECKING:
    from lightning_unlearn.requests import UnlearnResult

app = typer.Typer(
    name="mpu", help="Let a client unlearn on disguised copies of a model.", no_args_is_help=True
)


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def _folder(text: str) -> Any:
    return typer.Option(metavar="DIR", help=text, exists=True, file_okay=False)


def _file(text: str) -> Any:
    return typer.Option(metavar="FILE", help=text, exists=True, dir_okay=False)


Model = Annotated[Path, _folder("The model, as first saved or after any round.")]
Name = Annotated[str, _option("TEXT", "The model's name in the store.")]


@dataclass
class _RowOptions:
    """How a file of rows becomes batches."""

    prompt: Annotated[str, _option("COLUMN", "The rows' prompts.")] = "question"
    answer: Annotated[str, _option("COLUMN", "The rows' answers.")] = "answer"
    messages: Annotated[str | None, _option("COLUMN", "Chat messages, in place of those two.")] = (
        None
    )
    text: Annotated[str | None, _option("COLUMN", "Plain text, in place of those two.")] = None
    template: Annotated[
        str | None,
        _option("TEXT", "Text around {prompt}, as in training. Default: the chat template."),
    ] = None
    batch_size: Annotated[int, typer.Option(min=1, metavar="N", help="Rows a batch.")] = 8


@app.command()
@with_option_groups
def publish(
    out: Annotated[Path, typer.Argument(help="The folder for the copies.")],
    model: Model,
    copies: Annotated[int, _option("M", "How many copies; at least 2.")] = 2,
    noise: Annotated[
        float, _option("SHARE", "Of a tensor's size, or its distance from --base.")
    ] = 0.01,
    base: Annotated[
        str | None, _option("MODEL", "The public model that it was fine-tuned from.")
    ] = None,
    ids: Annotated[
        list[str] | None, typer.Option("--id", metavar="ID", help="A sample that will be erased.")
    ] = None,
    *,
    listed: IdOptions,
    record_unknown: Annotated[
        bool, typer.Option("--record-unknown", help="Bar ids that the store never saw.")
    ] = False,
    name: Name = "model",
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """The server opens a round, and writes the copies to send."""
    chosen = listed.read(ids) if ids or listed.given else NamedIds()
    if listed.given and not (chosen.ids or chosen.subjects):
        print_answer({"copies": []}, NOTHING_TO_DO, as_json=as_json)
        return

    from lightning_unlearn.mpu import MPUServer, inputs

    server = MPUServer(
        inputs.load_model(model),
        store,
        copies=copies,
        noise=noise,
        base=None if base is None else inputs.load_model(base),
        tokenizer=inputs.own_tokenizer(model),
        name=name,
    )
    folders = server.publish(
        out, chosen.ids, subjects=chosen.subjects, unknown="record" if record_unknown else "raise"
    )
    text = f"Published {len(folders)} copies. Send the folder {out} to the client."
    print_answer({"copies": folders}, text, as_json=as_json)


@app.command()
@with_option_groups
def unlearn(
    copies: Annotated[Path, typer.Argument(help="The folder that the server sent.")],
    updates: Annotated[Path, typer.Argument(help="The folder to send back.")],
    method: Annotated[str, _option("NAME", "Such as npo, gradient_ascent or orthograd.")],
    forget: Annotated[Path, _file("Rows to forget, as JSON Lines, JSON or Parquet.")],
    retain: Annotated[Path | None, _file("Rows to keep.")] = None,
    held_out: Annotated[Path | None, _file("Like rows that the model never saw.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="A method's setting. May be repeated."),
    ] = None,
    tokenizer: Annotated[Path | None, _folder("In place of the one in the copies.")] = None,
    *,
    layout: _RowOptions,
    device: Annotated[str | None, _option("NAME", "Default: CUDA if there is one.")] = None,
    as_json: JsonOption = False,
) -> None:
    """The client unlearns on each copy, and writes the changes of their weights.

    The exit status is 1 if the method missed its goal. Nothing is written then.
    """
    from lightning_unlearn.mpu import MPUClient, inputs

    chosen = inputs.method_from(method, settings or ())
    own = inputs.own_tokenizer(tokenizer) if tokenizer else inputs.tokenizer_of_copies(copies)
    task = _task(own, tokenizer, layout.template)
    files = {"forget": forget, "retain": retain, "held_out": held_out}
    data = {key: _loader(task, path, layout) for key, path in files.items() if path}
    result = MPUClient(chosen, **data, task=task, device=device).run(copies, updates)
    _show(result, as_json)
    if result.status == "target_missed":
        raise typer.Exit(CHECK_FAILED)


@app.command()
@with_option_groups
def apply(
    updates: Annotated[Path, typer.Argument(help="The folder that the client sent.")],
    model: Model,
    save: Annotated[Path | None, _option("DIR", "A new folder for the updated model.")] = None,
    learning_rate: Annotated[float, _option("SHARE", "Of the combined update.")] = 1.0,
    max_update_norm: Annotated[float, _option("SHARE", "Of the weights' norm.")] = 0.25,
    utility_data: Annotated[
        Path | None, _file("Rows whose answers the model must stay able to give.")
    ] = None,
    max_utility_drop: Annotated[
        float, _option("DROP", "By how much their mean probability a token may fall.")
    ] = 0.05,
    *,
    layout: _RowOptions,
    purge: Annotated[
        bool, typer.Option("--purge", help="Delete the tensors of the copies and updates.")
    ] = False,
    purge_remote: PurgeRemoteOption = False,
    name: Name = "model",
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """The server checks the updates, adds them to the model, and writes a receipt."""
    from lightning_unlearn.mpu import MPUServer, inputs

    if save is not None:
        _require_empty(save)
    tokenizer, utility = inputs.own_tokenizer(model), None
    if utility_data is not None:
        task = _task(tokenizer, model, layout.template)
        loader = _loader(task, utility_data, layout)

        def utility(scored: Any) -> float:
            total = sum(float((-task.score(scored, batch).loss).exp().sum()) for batch in loader)
            return total / len(loader.dataset)

    server = MPUServer(
        inputs.load_model(model),
        store,
        name=name,
        learning_rate=learning_rate,
        max_update_norm=max_update_norm,
        utility=utility,
        max_utility_drop=max_utility_drop,
    )
    result = server.apply(updates, purge=purge, purge_remote=purge_remote)
    if save is not None:
        try:
            _save(result.model, tokenizer, save, store)
        except Exception as error:
            raise UnlearnError(
                f"The round was applied, with the receipt {result.receipt}, but {save} could not "
                f"be written ({error}). The store has the weights: use `mpu export`."
            ) from error
    _show(result, as_json)


@app.command()
def export(
    out: Annotated[Path, typer.Argument(help="A new folder.")],
    model: Model,
    name: Name = "model",
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """The server saves the store's current weights, for from_pretrained."""
    from lightning_unlearn.mpu import MPUServer, inputs

    _require_empty(out)
    record = Store(store).lineage.require(name)
    current = MPUServer(inputs.load_model(model), store, name=name).model
    _save(current, inputs.own_tokenizer(model), out, store)
    print_answer(
        {"saved": out, "weights": record.weights}, f"Saved {name!r} in {out}.", as_json=as_json
    )


def _task(tokenizer: Any, source: Path | None, template: str | None) -> Any:
    from lightning_unlearn.integrations.huggingface import CausalLMTask

    if tokenizer is None:
        raise UnlearnError(
            f"{source} holds no tokenizer, and rows of text need one. Save it there."
        )
    # Padding is masked, so any token will do.
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return CausalLMTask(tokenizer, template=template)


def _loader(task: Any, path: Path, layout: _RowOptions) -> Any:
    from lightning_unlearn.integrations.huggingface import read_rows

    rows = read_rows(path)
    columns = {name: getattr(layout, name) for name in ("prompt", "answer", "messages", "text")}
    try:
        return task.loader(rows, layout.batch_size, **columns)
    except UnlearnError as error:
        raise UnlearnError(f"{path}: {error}") from error


def _require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UnlearnError(f"{folder} is not empty, and nothing is overwritten. Name a new folder.")


def _save(model: Any, tokenizer: Any, folder: Path, store: Path) -> None:
    from lightning_unlearn.integrations.huggingface import save_pretrained

    save_pretrained(model, folder, processor=tokenizer, store=store)


def _show(result: "UnlearnResult", as_json: bool) -> None:
    facts = {f.name: getattr(result, f.name) for f in fields(result) if f.name != "model"}
    print_answer(facts, result, as_json=as_json)
