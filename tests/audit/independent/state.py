"""The journal, folded."""

import json
import struct
from collections import defaultdict

from .signature import h


def uint32s(data):
    return struct.unpack(f"<{len(data) // 4}I", data)


def unpack_batches(data):
    count, *rest = uint32s(data)
    samples = iter(rest[count:])
    return [[next(samples) for _ in range(size)] for size in rest[:count]]


class State:
    """What some entries say."""

    def __init__(self, entries, blobs):
        self.blobs, self.orderly = blobs, True
        self.models, self.runs, self.requests, self.published = {}, {}, {}, {}
        self.tokens, self.links, self.readmissions = defaultdict(list), [], []
        self.named_files, self.named_blobs, self.packs = set(), set(), []
        for _, time, kind, payload, _ in entries:
            self.apply(time, kind, json.loads(payload))

    def begin(self, table, data, **more):
        self.orderly &= data["id"] == len(table) + 1
        table[data["id"]] = data | more

    def apply(self, time, kind, data):
        model, run = self.models.get(data.get("model")), self.runs.get(data.get("run"))
        request = self.requests.get(data.get("request"))
        if kind.partition(".")[0] in ("tokens", "subjects", "run", "request", "samples"):
            names = ("blob", "members", "val_members", "samples", "subjects")
            self.named_blobs |= {data[name] for name in names if data.get(name)}
        if kind in ("model.begun", "files.set"):
            self.named_files |= set(data["files"].values())
        if kind in ("run.visited", "run.amended"):
            self.orderly &= not run.get("finished") and "plan" not in data
        match kind:
            case "tokens.added":
                self.tokens[data["kind"]] += self.token_list(data["blob"])
            case "subjects.linked" | "samples.packed":
                pairs = struct.iter_unpack("<q", self.blobs[data["blob"]])
                links = self.links if kind == "subjects.linked" else self.packs
                links.extend(divmod(pair, 2**32) for (pair,) in pairs)
            case "model.begun":
                self.begin(self.models, data, weights=None, live=data["request"] is None)
            case "model.amended":
                start = model["recipe"].get("start")
                self.orderly &= data.get("recipe", {}).get("start", start) == start
                model["parents"] += data.get("parents", [])
                model["gap"] = data.get("gap", model["gap"])
            case "files.set":
                model["files"] = {r: d for r, d in (model["files"] | data["files"]).items() if d}
            case "model.published":
                model.update(weights=data["weights"], live=True)
                self.published[model["name"]] = model
                while model := self.models.get(model["replaces"]):
                    model.update(files={}, live=False)
            case "model.ended":
                model.update(files={}, live=False)
            case "run.begun":
                offered = self.blobs[data["members"]] if data["members"] else b"L"
                fit_plan = h(offered + model["files"].get("random", "").encode())
                self.begin(self.runs, data, train=[], validate=[], fit_plan=fit_plan)
                model["runs"].append(data["id"])
            case "run.visited":
                run[data["use"]] += unpack_batches(self.blobs[data["blob"]])
            case "run.amended":
                run.update(data)
            case "request.received":
                self.begin(self.requests, {"received": time} | data, services=[])
            case "request.served":
                for each in (request, *(self.requests[n] for n in data.get("also", ()))):
                    each["services"].append(data["service"])
                    each["published"] = each.get("published") or data["service"]["published"]
            case "request.closed":
                request["services"] = []
            case "request.cancelled":
                self.orderly &= not request.get("published")
                request["cancelled"] = True
            case "samples.readmitted":
                so_far = len(self.requests), len(self.runs)
                self.orderly &= (data["after_request"], data["after_run"]) == so_far
                self.readmissions.append(data)

    def token_list(self, blob):
        text = self.blobs[blob].hex()
        return [text[start : start + 32] for start in range(0, len(text), 32)]

    def sample_set(self, blob):
        data = self.blobs[blob] if blob else b"L"
        if data[:1] == b"L":
            return set(uint32s(data[1:]))
        return {n for n in range(8 * len(data[1:])) if data[1 + n // 8] & 128 >> n % 8}

    def erased(self, number, run):
        request, lifted = self.requests[number], set()
        for later in self.readmissions:
            if number <= later["after_request"] and run["id"] > later["after_run"]:
                lifted |= {*self.token_list(later["samples"]), *self.token_list(later["subjects"])}
        named = {*self.token_list(request["samples"]), *self.token_list(request["subjects"])}
        named = set() if request.get("cancelled") else named - lifted
        samples, subjects = self.tokens["sample"], self.tokens["subject"]
        owned = {n for owner, n in self.links if subjects[owner] in named}
        own = {n for n, t in enumerate(samples) if t in named or (n in owned and t not in lifted)}
        return own | {row for sample, row in self.packs if sample in own}

    def forebears(self, number):
        while number := self.models[number]["replaces"]:
            yield number

    def behind(self, model):
        yield from (self.runs[number] for number in model["runs"])
        for parent in model["parents"]:
            yield from self.behind(self.models[parent])
