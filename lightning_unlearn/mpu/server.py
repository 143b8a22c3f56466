"""The side that owns the model."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from lightning_unlearn._arguments import positive_number, real_number, whole_number
from lightning_unlearn._runtime.internals import uncompiled
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.mpu.architectures import language_model_in
from lightning_unlearn.mpu.copies import write_copies
from lightning_unlearn.mpu.messages import COPY, UPDATE, Folder, Outbox, read_message
from lightning_unlearn.mpu.noise import noise_scales
from lightning_unlearn.mpu.request import ServedModel, UpdateRequest
from lightning_unlearn.mpu.rounds import CopyRounds
from lightning_unlearn.mpu.secret import Secret
from lightning_unlearn.mpu.versions import catch_up, enrol
from lightning_unlearn.requests import (
    Erasure,
    LifeCycle,
    Unknown,
    UnlearnResult,
    open_request,
    serve,
)
from lightning_unlearn.store import Erased, Store
from lightning_unlearn.store.record_writer import check_name
from lightning_unlearn.store.store import has_store, store_path

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class MPUServer:
    """Publishes disguised copies of a language model, and applies what a client did to them.

    Args:
        model: A Llama, Mistral, Qwen2, Qwen3 or GPT-2 language model, or a module around one. It
            is updated in place, also if the store has newer weights for it.
        store: Keeps the open round's secret, the current weights and the receipts.
        copies: How many copies a round has. Each costs the client one run of its method.
        noise: Each tensor's noise, as a share of its size, or of its distance from ``base``.
        base: The public model that ``model`` was fine-tuned from.
        tokenizer: Saved with each copy.
        name: The model's name in the store.
        learning_rate: The share of the combined update that is applied.
        max_update_norm: The largest norm of an update, as a share of the weights'. ``None``: any.
        utility: Scores a model; higher is better. It is called before and after an update.
        max_utility_drop: By how much that score may fall.

    Raises:
        UnlearnError: If a setting is out of range, the architecture is not one of those above, or
            the store has another model of that name.
    """

    def __init__(
        self,
        model: nn.Module,
        store: str | os.PathLike[str] | Store = "unlearn",
        *,
        copies: int = 2,
        noise: float = 0.01,
        base: nn.Module | None = None,
        tokenizer: "PreTrainedTokenizerBase | None" = None,
        name: str = "model",
        learning_rate: float = 1.0,
        max_update_norm: float | None = 0.25,
        utility: Callable[[Any], float] | None = None,
        max_utility_drop: float = 0.05,
    ) -> None:
        check_name(name)
        self._copies = whole_number("copies", copies, least=2)
        self._noise = real_number("noise", noise, least=0)
        if max_update_norm is not None:
            max_update_norm = real_number("max_update_norm", max_update_norm, least=0)
        if utility is not None and not callable(utility):
            raise UnlearnError(f"utility={utility!r} is no function. Pass one that scores a model.")
        if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
            raise UnlearnError(f"tokenizer={tokenizer!r} is no tokenizer. Pass a loaded one.")
        self.model = uncompiled(model)
        self._served = ServedModel(
            name,
            self.model,
            language_model_in(self.model),
            positive_number("learning_rate", learning_rate),
            max_update_norm,
            utility,
            real_number("max_utility_drop", max_utility_drop, least=0),
        )
        self._base = None if base is None else language_model_in(base, "base")
        self._path, self._tokenizer = store_path(store), tokenizer
        if has_store(self._path):
            opened = Store(self._path)
            with opened.serving():
                catch_up(opened, name, self.model)

    def publish(
        self,
        folder: Folder,
        ids: Any = (),
        *,
        subjects: Any = (),
        unknown: Unknown = "raise",
    ) -> list[Path]:
        """Open a round in place of any open one, and write its copies for the client.

        The round's request is pending until ``apply``. The store bars its ids and subjects from
        later fits, and the receipt has them.

        Args:
            folder: Where the copies go. Earlier copies in it are replaced.
            ids: The samples that the client says it will erase.
            subjects: The people whose samples it says it will erase.
            unknown: ``"record"`` goes on past ids and subjects that the store never saw.

        Returns:
            The folder of each copy.

        Raises:
            UnlearnError: If an id is unknown, a copy would not compute what the model does, or
                ``folder`` cannot be written or has other files in the way.
        """
        name, language_model = self._served.name, self._served.language_model
        base = None if self._base is None else self._base.state_dict()
        scales = noise_scales(dict(language_model.named_parameters()), base, self._noise)
        store, secret = Store(self._path, create=True), Secret.new()
        rounds = CopyRounds(store, name)
        with (
            open_request(store, ids, subjects, unknown=unknown) as cycle,
            Outbox(COPY, folder, secrets.token_hex(16), self._copies) as outbox,
        ):
            record = catch_up(store, name, self.model)
            write_copies(language_model, outbox, secret, self._copies, scales, self._tokenizer)
            if not (cycle.ids or cycle.subjects):
                _continue_unnamed_request(cycle, rounds)
            scaled_by = "weights" if base is None else "distance from base"
            settings = {"copies": self._copies, "noise": self._noise, "scaled_by": scaled_by}
            with store.journal.transaction():
                record = record or enrol(store, name, self.model)
                request = cycle.record()
                rounds.open(
                    outbox.parts, secret, request=request, model=record.id, settings=settings
                )
            outbox.send()
            rounds.forget_spent_secrets()
            for part in outbox.parts if record.runs else ():
                store.artifacts.add(part.folder / COPY.tensors, record)
        return [part.folder for part in outbox.parts]

    def apply(
        self, updates: Folder, *, purge: bool = False, purge_remote: bool = False
    ) -> UnlearnResult:
        """Add the client's updates to the model, and write a receipt.

        Args:
            updates: The folder that the client wrote.
            purge: Delete the copies' and updates' tensors, instead of only listing them.
            purge_remote: Delete the recorded copies at URLs and in MLflow.

        Returns:
            The approximate result, with the updated model and the receipt's path. Its status is
            ``"nothing_to_do"`` if the updates are zero.

        Raises:
            UnlearnError: If the updates are damaged, too large, from another round or applied
                already, or fail the utility check. The model is then unchanged, and an open
                round stays open.
        """
        parts = read_message(UPDATE, updates)
        store = Store(self._path)
        request = UpdateRequest(self._served, CopyRounds(store, self._served.name), parts)
        result = serve(store, Erasure(purge=purge, purge_remote=purge_remote), request)
        result.model = self.model
        if not result.details["update_norm"]:
            result.status = "nothing_to_do"
        return result


def _continue_unnamed_request(cycle: LifeCycle, rounds: CopyRounds) -> None:
    """A round that takes an open one's place serves that one's request, unless that has names."""
    for round in rounds.all()[-1:]:
        request = cycle.store.records.requests[round.request]
        erased: Erased = cycle.store.erasures.of(request)
        if round.updates is None and not (request.cancelled or erased.bars_anything):
            cycle.request = request
