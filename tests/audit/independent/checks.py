"""Each check yields the conditions that must hold."""

import json
import sqlite3
import struct
from contextlib import closing
from itertools import takewhile
from pathlib import Path

from .signature import h, jcs, signature_holds
from .state import State, unpack_batches

DTYPES = {"F": "float", "I": "int", "U": "uint", "BF": "bfloat", "BOOL": "bool"}


def weights_hash(digests):
    return h(json.dumps(sorted([name, digest] for name, digest in digests.items() if digest)))


class Audit:
    def __init__(self, receipt, folder):
        self.receipt, self.folder, self.head = receipt, folder, receipt["journal"]["sequence"]
        with closing(sqlite3.connect(folder / "ledger.sqlite")) as ledger:
            self.entries = ledger.execute("SELECT * FROM journal ORDER BY sequence").fetchall()
            self.last = ledger.execute("SELECT * FROM head").fetchall()
            self.blobs = dict(ledger.execute("SELECT * FROM blobs"))

    def journal(self):
        previous = "0" * 64
        for number, (sequence, time, kind, payload, digest) in enumerate(self.entries, 1):
            previous = h("\n".join([previous, str(number), time, kind, payload]))
            yield (sequence, digest) == (number, previous)
        yield self.last == [(len(self.entries), previous)]
        yield json.loads(self.entries[0][3])["id"] == self.receipt["store"]
        others = [json.loads(path.read_bytes()) for path in self.folder.glob("receipts/*.json")]
        for other in [self.receipt, *others]:
            if self.entries[other["journal"]["sequence"] - 1 :][:1] == [] or (
                self.entries[other["journal"]["sequence"] - 1][4] != other["journal"]["hash"]
            ):
                yield other is not self.receipt and not signature_holds(other)
        self.then = State(self.entries[: self.head], self.blobs)
        self.now = State(self.entries, self.blobs)
        self.exact = [
            self.then.models.get(service["model"])
            for service in self.receipt["models"]
            if service["guarantee"] == "exact" and not service["target_missed"]
        ]

    def history(self):
        yield self.now.orderly
        yield from (len(set(tokens)) == len(tokens) for tokens in self.now.tokens.values())
        number = self.receipt["request"]
        yield not self.then.requests[number].get("cancelled")
        first, last = (self.then.erased(number, {"id": run}) for run in (0, float("inf")))
        yield first == last

    def record(self):
        receipt, request = self.receipt, self.then.requests[self.receipt["request"]]
        yield receipt["received"] == request["received"]
        yield receipt["samples"] == self.then.token_list(request["samples"])
        yield receipt["subjects"] == self.then.token_list(request["subjects"])
        for claimed, served in zip(receipt["models"], request["services"], strict=True):
            yield all(claimed[name] == value for name, value in served.items())
            if served["published"] or (served["model"] and served["guarantee"] == "exact"):
                model = self.then.models[served["model"]]
                yield model["weights"] == served["weights_after"]
                yield model["name"] == served["name"].partition("@")[0]
        closings = takewhile(lambda entry: entry[2] == "request.closed", self.entries[self.head :])
        yield h(jcs(receipt)) in [json.loads(entry[3])["digest"] for entry in closings]

    def path(self, digest):
        return self.folder / "objects" / f"{bytes.fromhex(digest).hex()}.safetensors"

    def files(self):
        yield from (h(self.blobs[digest]) == digest for digest in self.now.named_blobs)
        for model in self.now.models.values():
            for digest in model["files"].values():
                yield not self.path(digest).is_symlink()
                yield h(self.path(digest).read_bytes()) == digest

    def digests(self, digest):
        data = self.path(digest).read_bytes()
        (size,) = struct.unpack("<Q", data[:8])
        header, body = json.loads(data[8 : 8 + size]), data[8 + size :]
        [pairs] = json.loads(header["__metadata__"]["tree"]).values()
        digests = dict.fromkeys(name for name, _ in pairs)
        for name, node in pairs:
            if tensor := node and header[node["tensor"]]:
                family = tensor["dtype"].rstrip("0123456789")
                dtype = tensor["dtype"].replace(family, DTYPES[family])
                title = f"torch.{dtype}{tuple(tensor['shape'])}\0".encode()
                digests[name] = h(title + body[slice(*tensor["data_offsets"])])
        return digests

    def parts(self, model):
        """The digests that each weights file gives, and those of the whole model."""
        files, parts, whole = model["files"], {}, {}
        start = self.digests(files["start"]) if "start" in files else {}
        roles = [role for role in files if role.startswith("weights")]
        for place, role in enumerate(sorted(roles, key=lambda role: (len(role), role))):
            parts[role] = start | self.digests(files[role])
            prefix = "" if role == "weights" else f"members.{place}."
            whole |= {prefix + name: digest for name, digest in parts[role].items()}
        return parts, whole

    def later(self):
        names = {model["name"] for model in self.exact}
        return [
            model
            for number, model in self.now.models.items()
            if model["live"] and model["name"] in names
            if number not in self.then.models or model is self.now.published[model["name"]]
        ]

    def weights(self):
        for model in self.later():
            parts, whole = self.parts(model)
            yield not parts or weights_hash(whole) == model["weights"]
        for service in self.receipt["models"]:
            model = self.now.models.get(service["model"], {"files": {}})
            files = model["files"]
            parts, whole = self.parts(model)
            if not parts:
                continue
            signed = self.then.models[service["model"]]["files"]
            yield all(files.get(role) == signed.get(role) for role in ("start", *parts))
            start = self.digests(files["start"]) if "start" in files else {}
            yield not start or weights_hash(start) == service["lineage"]["start"]
            ended = {}
            for run in (self.now.runs[number] for number in model["runs"]):
                yield files.get(f"stage/{run['id']}") in (None, run.get("checkpoint"))
                ended["weights" if run["shard"] is None else f"weights/{run['shard']}"] = run
            from_runs = service["guarantee"] == "exact" and not model["recipe"].get("merged")
            for role, part in parts.items() if from_runs else ():
                yield weights_hash(part) == ended[role]["weights"]
            yield weights_hash(whole) == service["weights_after"]

    def purge(self):
        kept = {digest for model in self.then.models.values() for digest in model["files"].values()}
        later = "".join(payload for _, _, _, payload, _ in self.entries[self.head :])
        for digest in self.then.named_files - kept - {None}:
            yield digest in later or not self.path(digest).exists()
        for run in self.tainted() if self.receipt["guarantee"] != "none" else ():
            yield all(f"stage/{run['id']}" not in m["files"] for m in self.then.models.values())

    def tainted(self):
        for run in self.then.runs.values():
            erased = self.then.erased(self.receipt["request"], run)
            if not all(erased.isdisjoint(batch) for batch in run["train"]):
                yield run

    def commitment(self):
        published = {s["model"] for s in self.receipt["models"] if s["published"]}
        for model in self.exact:
            if model["id"] in published and model["kind"] in ("fit", "sisa"):
                yield all(self.then.runs[number]["plan"] for number in model["runs"])
        for run in (run for model in self.exact for run in self.then.behind(model)):
            batches, members = run["train"], self.then.sample_set(run["members"])
            yield not run["members"] or all(set(batch) <= members for batch in batches)
            flat = [len(batches), *map(len, batches), *(n for batch in batches for n in batch)]
            if run["shard"] is None or not run["plan"]:
                yield run["plan"] in (None, run["fit_plan"])
            elif h(struct.pack(f"<{len(flat)}I", *flat)) != run["plan"]:
                planned = unpack_batches(self.blobs[run["plan"]])
                extra = batches[len(planned) :]
                yield h(self.blobs[run["plan"]]) == run["plan"]
                yield batches[: len(planned)] == planned[: len(batches)]
                yield extra == planned[len(planned) - len(extra) :]

    def batches(self):
        for state, models in ((self.then, self.exact), (self.now, self.later())):
            for run in (run for model in models for run in state.behind(model)):
                erased = state.erased(self.receipt["request"], run)
                seen = run["train"] + (run["validate"] if run.get("steered") else [])
                seen += [] if run.get("finished") else [state.sample_set(run["members"])]
                yield all(erased.isdisjoint(batch) for batch in seen)

    def retrained(self):
        then, tainted = self.then, set()
        for run in self.tainted():
            tainted.add(run.get("weights"))
            tainted |= {m["weights"] for m in then.models.values() if run["id"] in m["runs"]}
        readmitted = len(self.now.readmissions) > len(then.readmissions)
        for model in [*self.exact, *([] if readmitted else self.later())]:
            own = {self.now.runs[number].get("weights") for number in model["runs"]}
            yield not {*own, model["weights"], model["recipe"].get("start")} & (tainted - {None})
        for model in self.exact:
            service = next(s for s in self.receipt["models"] if s["model"] == model["id"])
            if service["published"]:
                old = then.models[model["replaces"]]
                yield model["runs"] and not model["forgotten"]
                same = old["recipe"].get("start") == model["recipe"].get("start")
                declared = service["settings"].get("start") == "given"
                declared |= service.get("compared", {}).get("start") == "given"
                dropped = set(old["parents"]) - set(model["parents"])
                rebuilt = any(dropped & {*then.forebears(parent)} for parent in model["parents"])
                yield same or declared or rebuilt


def holds(conditions):
    try:
        return all(conditions())
    except (LookupError, ValueError, TypeError, OSError):
        return False


def failures(receipt_path, store=None, signer=None):
    """The names of the checks that fail."""
    receipt = json.loads(Path(receipt_path).read_bytes())
    failed = [] if holds(lambda: [signature_holds(receipt)]) else ["signature"]
    if signer and (failed or receipt["signer"] != signer):
        failed.append("signer")
    if store:
        audit = Audit(receipt, Path(store))
        if not holds(audit.journal):
            return [*failed, "journal"]
        names = (
            "history",
            "record",
            "files",
            "weights",
            "purge",
            "commitment",
            "batches",
            "retrained",
        )
        failed += [name for name in names if not holds(getattr(audit, name))]
    return failed
