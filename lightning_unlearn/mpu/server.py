"""The side that owns the model."""

import math
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.gradients import Vector, evaluating
from lightning_unlearn.mpu.architectures import language_model_in
from lightning_unlearn.mpu.combining import combine, norm
from lightning_unlearn.mpu.copies import probe, write_copies
from lightning_unlearn.mpu.messages import COPY, UPDATE, Folder, Outbox, Part, read_message
from lightning_unlearn.mpu.noise import noise_scales
from lightning_unlearn.mpu.rounds import Round, Rounds
from lightning_unlearn.mpu.secret import Secret
from lightning_unlearn.mpu.versions import catch_up, draft_after, enrol
from lightning_unlearn.requests import LifeCycle, Service, UnlearnResult, open_request
from lightning_unlearn.store import Erased, Leftover, Model, Store
from lightning_unlearn.store.journal import LEDGER_NAME
from lightning_unlearn.store.recording import check_name
from lightning_unlearn.store.store import store_path

_UNSEEN = (
    "The client chose the data and the method, and sent only weight changes. The server did "
    "not check what they remove."
)
_UNNAMED = "The request names no ids or subjects, so a later fit does not leave those rows out."
_ZERO = "The updates are zero, as when a client's goal is met at the start. No weight changed."
_WIDENED = "The model is now float32: in 16 bits, most of a small update rounds away."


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
    """

    def __init__(
        self,
        model: nn.Module,
        store: str | os.PathLike[str] | Store = "unlearn",
        *,
        copies: int = 2,
        noise: float = 0.01,
        base: nn.Module | None = None,
        tokenizer: Any = None,
        name: str = "model",
        learning_rate: float = 1.0,
        max_update_norm: float | None = 0.25,
        utility: Callable[[Any], float] | None = None,
        max_utility_drop: float = 0.05,
    ) -> None:
        check_name(name)
        _expect("copies", copies, 2, whole=True)
        _expect("noise", noise, 0)
        _expect("learning_rate", learning_rate, 1e-30)
        _expect("max_utility_drop", max_utility_drop, 0)
        if max_update_norm is not None:
            _expect("max_update_norm", max_update_norm, 0)
        if utility is not None and not callable(utility):
            raise UnlearnError(f"utility={utility!r} is no function. Pass one that scores a model.")
        if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
            raise UnlearnError(f"tokenizer={tokenizer!r} is no tokenizer. Pass a loaded one.")
        self.model: Any = getattr(model, "_orig_mod", model)
        self._inner = language_model_in(self.model)
        self._base = None if base is None else language_model_in(base, "base")
        self._path, self._name, self._tokenizer = store_path(store), name, tokenizer
        self._copies, self._noise, self._learning_rate = int(copies), float(noise), learning_rate
        self._max_update_norm = max_update_norm
        self._utility, self._max_utility_drop = utility, max_utility_drop
        if (self._path / LEDGER_NAME).is_file():
            opened = Store(self._path)
            with opened.serving():
                catch_up(opened, name, self.model)

    def publish(
        self,
        folder: Folder,
        ids: Any = (),
        *,
        subjects: Any = (),
        unknown: Literal["raise", "record"] = "raise",
    ) -> list[Path]:
        """Open a round in place of any open one, and return the folders of its copies.

        Its request is pending until ``apply``.

        Args:
            ids, subjects, unknown: What the client says that it will erase, as for
                ``trainer.unlearn``. The store bars them from later fits, and the receipt has them.
        """
        base = None if self._base is None else self._base.state_dict()
        scales = noise_scales(dict(self._inner.named_parameters()), base, self._noise)
        store, secret = Store(self._path, create=True), Secret.new()
        rounds = Rounds(store, self._name)
        with (
            open_request(store, ids, subjects, unknown=unknown) as cycle,
            Outbox(COPY, folder, secrets.token_hex(16), self._copies) as outbox,
        ):
            record = catch_up(store, self._name, self.model)
            write_copies(self._inner, outbox, secret, self._copies, scales, self._tokenizer)
            if not (cycle.ids or cycle.subjects):
                _continue_unnamed_request(cycle, rounds)
            scaled_by = "weights" if base is None else "distance from base"
            settings = {"copies": self._copies, "noise": self._noise, "scaled_by": scaled_by}
            with store.journal.transaction():
                record = record or enrol(store, self._name, self.model)
                request = cycle.record()
                rounds.open(
                    outbox.parts, secret, request=request, model=record.id, settings=settings
                )
            outbox.send()
            rounds.forget_spent_secrets()
            for part in outbox.parts if record.runs else ():
                store.artifacts.add(part.folder / COPY.tensors, record)
        return [part.folder for part in outbox.parts]

    def apply(self, updates: Folder, *, purge: bool = False) -> UnlearnResult:
        """Add the client's updates to the model, and write a receipt.

        If they are refused, the model is unchanged and the round stays open.

        Args:
            purge: Delete the copies' and updates' tensors, instead of only listing them.
        """
        parts = read_message(UPDATE, updates)
        store = Store(self._path)
        rounds = Rounds(store, self._name)
        with open_request(store) as cycle:
            round = rounds.answered_by(parts)
            record = catch_up(store, self._name, self.model)
            cycle.request = store.records.requests[round.request]
            cycle.own = store.erasures.of(cycle.request)
            services = []
            if round.updates is None:
                assert record is not None
                self._serve(cycle, rounds, round, record, parts)
            else:
                services = [_served_before(cycle)]
            rounds.forget_spent_secrets()
            leftovers = [*rounds.leftovers(), *self._first_checkpoint()]
            result = cycle.finish(services, purge=purge, leftovers=leftovers)
        result.model = self.model
        if not result.details["update_norm"]:
            result.status = "nothing_to_do"
        return result

    def _serve(
        self, cycle: LifeCycle, rounds: Rounds, round: Round, record: Model, parts: list[Part]
    ) -> None:
        store, bound = cycle.store, self._max_update_norm
        update = combine(self._inner, parts, rounds.secret(round), bound)
        service = Service(
            record.label,
            "mpu",
            "approximate",
            round.settings | {"learning_rate": self._learning_rate, "max_update_norm": bound},
            weights_before=record.weights,
            notes=[_UNSEEN, *([] if cycle.own.bars_anything else [_UNNAMED])],
            details={
                "round": round.id,
                "copies": round.copies,
                "updates": [part.digest for part in parts],
                "update_norm": norm(update) / norm(dict(self._inner.named_parameters())),
            },
        )
        if any(parameter.dtype.itemsize < 4 for parameter in self._inner.parameters()):
            service.notes.append(_WIDENED)
        if not service.details["update_norm"]:
            service.notes.append(_ZERO)
        before = self._score()
        with self._updated(update):
            self._check_updated(service, before, parts[0].folder.parent)
            request = cycle.record()
            draft, weights = draft_after(store, record, self.model, request, cycle.own)
            service.weights_after = weights
            with store.journal.transaction():
                cycle.publish(service, draft)
                rounds.close(parts)

    @contextmanager
    def _updated(self, update: Vector) -> Iterator[None]:
        """The new weights take over the update's memory. After an error, the old ones are back."""
        parameters = dict(self._inner.named_parameters())
        old = {name: parameter.data for name, parameter in parameters.items()}
        try:
            is_zero, moved = not norm(update), False
            for name, parameter in parameters.items():
                new = update.pop(name).to(parameter.device).mul_(self._learning_rate)
                parameter.data = new.add_(old[name])
                moved = moved or bool((new != old[name]).any())
            if not (moved or is_zero):
                raise UnlearnError(
                    "The updates are refused: they are so small that they round away. Have the "
                    "client take larger steps, or raise learning_rate=."
                )
            yield
        except BaseException:
            for name, parameter in parameters.items():
                parameter.data = old[name]
            raise

    def _check_updated(self, service: Service, before: float | None, folder: Path) -> None:
        start = f"The updates in {folder} are refused:"
        is_finite = all(parameter.isfinite().all() for parameter in self._inner.parameters())
        if not (is_finite and probe(self._inner).isfinite().all()):
            raise UnlearnError(
                f"{start} with them the model's outputs are not finite. Have the client take "
                "smaller steps."
            )
        after = self._score()
        if before is None or after is None:
            return
        if not (math.isfinite(before + after) and before - after <= self._max_utility_drop):
            raise UnlearnError(
                f"{start} they fail the utility check. The score went from {before:.4g} to "
                f"{after:.4g}, and max_utility_drop is {self._max_utility_drop:g}. Have the "
                "client keep more retain data or use another method, or allow a larger drop."
            )
        service.settings["max_utility_drop"] = self._max_utility_drop
        service.metrics = {"before": {"utility": before}, "after": {"utility": after}}

    def _score(self) -> float | None:
        if self._utility is None:
            return None
        with evaluating(self.model), torch.no_grad():
            score = self._utility(self.model)
        try:
            if isinstance(score, bool) or getattr(score, "dtype", None) in (bool, torch.bool):
                raise TypeError
            return float(score)
        except (TypeError, ValueError):
            raise UnlearnError(
                f"utility= returned {score!r}. Return one number, higher for a better model."
            ) from None

    def _first_checkpoint(self) -> list[Leftover]:
        """The files that the model was loaded from. They are listed, and never purged."""
        source = self._inner.name_or_path
        patterns = ("model*.safetensors", "pytorch_model*.bin") if source else ()
        paths = [path for pattern in patterns for path in sorted(Path(source).glob(pattern))]
        return [Leftover(path.resolve(), None) for path in paths]


def _continue_unnamed_request(cycle: LifeCycle, rounds: Rounds) -> None:
    """A round that takes an open one's place serves that one's request, unless that has names."""
    for round in rounds.all()[-1:]:
        request = cycle.store.records.requests[round.request]
        erased: Erased = cycle.store.erasures.of(request)
        if round.updates is None and not (request.cancelled or erased.bars_anything):
            cycle.request = request


def _served_before(cycle: LifeCycle) -> Service:
    """The service of a call that published its weights and crashed before the receipt."""
    assert cycle.request is not None
    facts = cycle.request.services[-1]
    facts = facts | {"weights_before": facts["weights_after"]}
    return Service(**{key: facts[key] for key in facts.keys() - {"model", "published"}})


def _expect(name: str, value: Any, least: float, *, whole: bool = False) -> None:
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (is_number and least <= value < math.inf):
        raise UnlearnError(
            f"MPUServer cannot use {name}={value!r}. Pass a {'whole ' * whole}number of at least "
            f"{least:g}."
        )
