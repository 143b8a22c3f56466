"""What the journal says, folded into records. Nothing else changes them."""

from dataclasses import dataclass, field
from typing import Any, Literal

from lightning_unlearn.store.ledger import NO_HASH, Entry

INPUTS = "inputs"
"""In a model's ``recipe``: the blob of all samples that its set-up was given."""

Use = Literal["train", "validate"]
Guarantee = Literal["exact", "approximate"]
ModelState = Literal["unfinished", "current", "earlier", "draft", "replaced", "retired", "dropped"]


@dataclass
class Visits:
    """Consecutive batches of one epoch."""

    use: Use
    epoch: int
    blob: str
    count: int


@dataclass
class RunRecord:
    """One unbroken stretch of training: a plain fit, or one SISA stage.

    ``members``, ``val_members``, ``trained`` and ``validated`` name blobs that hold sets of
    samples. The members are those on offer, known before training; a stream has none.
    """

    id: int
    model: int
    shard: int | None = None
    slice: int | None = None
    members: str | None = None
    val_members: str | None = None
    plan: str | None = None
    visits: list[Visits] = field(default_factory=list)
    finished: bool = False
    trained: str | None = None
    validated: str | None = None
    steered: bool = False
    weights: str | None = None
    checkpoint: str | None = None
    reads: list[str] = field(default_factory=list)
    """Blobs of samples that reached it outside its batches: through a hook, or the set-up."""
    first_steps: str | None = None
    """A hash of its losses and weights after a few steps, for a short replay."""
    hooks_acted: bool = False
    """Whether its weights also changed between epochs, which a short replay would not show."""
    seconds: float | None = None
    """How long a stage took, from which a dry run estimates its own."""

    @property
    def samples_trained(self) -> int:
        """How many samples its training batches held, each counted once for every epoch."""
        return sum(visits.count for visits in self.visits if visits.use == "train")


@dataclass
class Model:
    """One version of a named model. A fit makes one, and each request makes its successor.

    ``runs`` are all the runs behind its weights, some shared with the version that it
    ``replaces``. ``parents`` are other models that its starting weights came from. ``forgotten``
    is the set that approximate methods have treated. ``gap`` says why its lineage is incomplete.
    ``began``, ``published`` and ``ended`` are times.
    """

    id: int
    name: str
    kind: str
    fit: int
    began: str
    state: ModelState
    recipe: dict[str, Any]
    runs: list[int]
    parents: list[int]
    files: dict[str, str]
    replaces: int | None = None
    request: int | None = None
    forgotten: str | None = None
    gap: str | None = None
    weights: str | None = None
    replaced_by: int | None = None
    published: str | None = None
    ended: str | None = None

    @property
    def live(self) -> bool:
        """Whether its weights may still be in use, so that requests must answer for them."""
        return self.state in ("unfinished", "current", "earlier")

    @property
    def label(self) -> str:
        """The name of the current model, and ``name@2`` for any other version of its second fit."""
        return self.name if self.state == "current" else f"{self.name}@{self.fit}"


@dataclass
class Sighting:
    """Weights that a model had at some time, known by the fingerprints of their tensors."""

    model: int
    weights: str
    fingerprints: str
    names: str
    final: bool
    sketches: str | None = None
    """A blob by which they are known after rounding, or after their adapters were merged."""


@dataclass
class Artifact:
    """A user's file that holds a model's influence. ``location`` names a private blob."""

    id: int
    model: int
    run: int | None
    location: str
    purged: bool = False


@dataclass
class RequestRecord:
    """``samples`` and ``subjects`` name blobs of sorted tokens.

    ``services`` says what was done for each model; the first ``receipted`` are in a receipt.
    ``recorded`` and ``closed`` are the times of its entry and of its last receipt, and it is due
    ``period`` after it was ``received``. ``ticket`` names a private blob.
    """

    id: int
    received: str
    samples: str
    subjects: str
    pending: bool = True
    cancelled: bool = False
    services: list[dict[str, Any]] = field(default_factory=list)
    receipted: int = 0
    receipts: list[dict[str, Any]] = field(default_factory=list)
    recorded: str = ""
    closed: str | None = None
    ticket: str | None = None
    period: dict[str, int] = field(default_factory=dict)
    extensions: list[dict[str, str]] = field(default_factory=list)

    @property
    def unreceipted(self) -> list[dict[str, Any]]:
        return self.services[self.receipted :]

    def awaits_receipt_for(self, model: Model | None) -> bool:
        """Whether its next receipt will speak of that version."""
        return model is not None and any(s["model"] == model.id for s in self.unreceipted)


@dataclass
class Readmission:
    """Lifts the requests up to ``after_request``, for the runs that follow ``after_run``."""

    samples: str
    subjects: str
    after_request: int
    after_run: int
    reason: str


@dataclass
class Records:
    sequence: int = 0
    hash: str = NO_HASH
    identity: dict[str, Any] = field(default_factory=dict)
    tokens: dict[str, list[str]] = field(default_factory=lambda: {"sample": [], "subject": []})
    links: list[str] = field(default_factory=list)
    packs: list[str] = field(default_factory=list)
    runs: dict[int, RunRecord] = field(default_factory=dict)
    models: dict[int, Model] = field(default_factory=dict)
    unended: dict[int, Model] = field(default_factory=dict)
    """The live models and the drafts, which are few however many versions there have been."""
    sightings: list[Sighting] = field(default_factory=list)
    artifacts: dict[int, Artifact] = field(default_factory=dict)
    requests: dict[int, RequestRecord] = field(default_factory=dict)
    readmissions: list[Readmission] = field(default_factory=list)
    shredded: set[str] = field(default_factory=set)
    period: dict[str, int] = field(default_factory=lambda: {"months": 1})
    """The time allowed for a request. The default is that of Article 12(3) of the GDPR."""
    others: list[Entry] = field(default_factory=list)
    """Entries of the kinds that integrations define."""

    def apply(self, entry: Entry) -> None:
        data = dict(entry.payload)
        match entry.kind:
            case "store.created":
                self.identity = data
            case "tokens.added":
                self.tokens[data["kind"]].append(data["blob"])
            case "subjects.linked":
                self.links.append(data["blob"])
            case "samples.packed":
                self.packs.append(data["blob"])
            case "model.begun":
                model = Model(began=entry.time, **data)
                self.models[model.id] = self.unended[model.id] = model
            case "model.amended":
                model = self.models[data["model"]]
                model.recipe.update(data.get("recipe", {}))
                model.parents = sorted({*model.parents, *data.get("parents", [])})
                model.gap = data.get("gap", model.gap)
            case "model.published":
                self._publish(self.models[data["model"]], data["weights"], entry.time)
            case "model.ended":
                self._end(self.models[data["model"]], data["state"], entry.time)
            case "files.set":
                model = self.models[data["model"]]
                merged = model.files | data["files"]
                model.files = {role: digest for role, digest in merged.items() if digest}
            case "run.begun":
                self.runs[data["id"]] = RunRecord(**data)
                self.models[data["model"]].runs.append(data["id"])
            case "run.visited":
                run = self.runs[data.pop("run")]
                run.visits.append(Visits(**data))
            case "run.amended":
                vars(self.runs[data.pop("run")]).update(data)
            case "run.read":
                self.runs[data["run"]].reads.append(data["blob"])
            case "weights.sighted":
                self.sightings.append(Sighting(**data))
            case "artifact.added":
                self.artifacts[data["id"]] = Artifact(**data)
            case "artifact.purged":
                self.artifacts[data["artifact"]].purged = True
            case "request.received":
                data.setdefault("received", entry.time)
                request = RequestRecord(recorded=entry.time, period=self.period, **data)
                self.requests[request.id] = request
            case "request.extended":
                self.requests[data.pop("request")].extensions.append(data)
            case "deadline.set":
                self.period = data["period"]
                for request in self.requests.values():
                    request.period = request.period if request.receipts else self.period
            case "request.reopened":
                self.requests[data["request"]].pending = True
            case "request.served":
                for number in (data["request"], *data.get("also", ())):
                    self.requests[number].services.append(data["service"])
                    self.requests[number].pending = True
            case "request.closed":
                request = self.requests[data.pop("request")]
                request.pending, request.receipted = False, len(request.services)
                request.receipts.append(data)
                request.closed = entry.time
            case "request.cancelled":
                self.requests[data["request"]].cancelled = True
            case "samples.readmitted":
                self.readmissions.append(Readmission(**data))
            case "blob.shredded":
                self.shredded.add(data["blob"])
            case _:
                self.others.append(entry)
        self.sequence, self.hash = entry.sequence, entry.hash

    def _publish(self, model: Model, weights: str, time: str) -> None:
        # Rebuilding an earlier fit for a request must not make it the current model again.
        before = self.models[model.replaces] if model.replaces else None
        rivals = [
            other
            for other in self.unended.values()
            if other.name == model.name and other.state == "current" and other is not before
        ]
        stays_earlier = model.state == "draft" and before and (rivals or before.state == "earlier")
        while before:
            if before.live:
                before.replaced_by = model.id
                self._end(before, "replaced", time)
            before = self.models[before.replaces] if before.replaces else None
        model.weights, model.published = weights, time
        # A fit may be retired while it runs, and still finish.
        self.unended = dict(sorted((self.unended | {model.id: model}).items()))
        model.state = "earlier" if stays_earlier else "current"
        for rival in rivals:
            if rival.state == "current" and not stays_earlier:
                rival.state = "earlier"

    def _end(self, model: Model, state: ModelState, time: str) -> None:
        self.unended.pop(model.id, None)
        model.state, model.files, model.ended = state, {}, time
