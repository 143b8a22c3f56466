"""An ensemble for TorchScript, which compiles neither ``*args`` nor a walk over any structure.

So a ``forward`` is written for the members' own signature and for the type that they return.
"""

import inspect
import linecache
import typing
from collections.abc import Iterable
from itertools import count
from typing import Any

import torch
from torch import nn

from lightning_unlearn._lightning.internals import scripting_modules
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.sisa.aggregates import AGGREGATES, Aggregate, majority

_numbers = count()
_SOURCE = """\
def combine(tensors: List[Tensor]) -> Tensor:
    stacked = torch.stack(tensors)
    if {takes_integers} or stacked.is_floating_point():
        return aggregate(stacked)
    return majority(stacked)

def present(tensor: Optional[Tensor]) -> Tensor:
    assert tensor is not None
    return tensor

def forward(self, {parameters}):
    {calls}
    return {combined}
"""


def scriptable(members: Iterable[nn.Module], aggregate: Aggregate) -> nn.Module:
    if getattr(aggregate, "__name__", None) == "<lambda>":
        raise UnlearnError(
            "aggregate= is a lambda, which TorchScript cannot compile. Define it with def, or "
            "export with method='trace' or torch.export."
        )
    members = list(members)
    with scripting_modules():
        scripts: list[Any] = [torch.jit.script(member) for member in members]
    names: dict[str, Any] = {name: vars(typing)[name] for name in ("List", "Optional")}
    names |= {"torch": torch, "Tensor": torch.Tensor, "majority": majority}
    names["aggregate"] = aggregate if callable(aggregate) else AGGREGATES[aggregate]
    schema, forward = scripts[0].forward.schema, members[0].forward
    parameters = _parameters(inspect.signature(forward, eval_str=True), names)
    arguments = ", ".join(argument.name for argument in schema.arguments[1:])
    outputs = [f"output_{place}" for place in range(len(scripts))]
    calls = [f"{out} = self.members[{n}].forward({arguments})" for n, out in enumerate(outputs)]
    returned = typing.get_type_hints(forward).get("return")
    source = _SOURCE.format(
        takes_integers=callable(aggregate),
        parameters=parameters,
        calls="\n    ".join(calls),
        combined=_combined(schema.returns[0].type, returned, outputs, names),
    )
    # The compiler reads a function's source, and keeps what it compiled by the function's name.
    names["__name__"] = file = f"shard_ensemble_{next(_numbers)}"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), names)
    module: nn.Module = type("ShardEnsemble", (nn.Module,), {"forward": names["forward"]})()
    module.members = nn.ModuleList(scripts)
    return module.train(members[0].training)


def _named(value: Any, names: dict[str, Any]) -> str:
    names[name := f"given_{len(names)}"] = value
    return name


def _parameters(signature: inspect.Signature, names: dict[str, Any]) -> str:
    texts = []
    for name, parameter in signature.parameters.items():
        if parameter.annotation is not parameter.empty:
            name += f": {_named(parameter.annotation, names)}"
        if parameter.default is not parameter.empty:
            name += f" = {_named(parameter.default, names)}"
        texts.append(name)
    return ", ".join(texts)


def _combined(kind: Any, hint: Any, values: list[str], names: dict[str, Any]) -> str:
    """The expression that combines ``values``, which have the TorchScript type ``kind``."""
    first, inner = values[0], kind.containedTypes()

    def at(key: Any, kind: Any, hint: Any = None) -> str:
        return _combined(kind, hint, [f"{value}[{key}]" for value in values], names)

    match kind.kind():
        case "TensorType":
            return f"combine([{', '.join(values)}])"
        case "FloatType":
            return f"({' + '.join(values)}) / {len(values)}"
        case "NoneType":
            return "None"
        case "OptionalType" if inner[0].kind() == "TensorType":
            given = _combined(inner[0], None, [f"present({value})" for value in values], names)
            return f"(None if {first} is None else {given})"
        case "TupleType":
            items = "".join(f"{at(place, each)}, " for place, each in enumerate(inner))
            return f"{_named(hint, names) if hasattr(hint, '_fields') else ''}({items})"
        case "ListType":
            key = _named(None, names)
            return f"[{at(key, inner[0])} for {key} in range(len({first}))]"
        case "DictType":
            key = _named(None, names)
            return f"{{{key}: {at(key, inner[1])} for {key} in {first}.keys()}}"
    raise UnlearnError(
        f"forward returns a {kind}, which TorchScript cannot combine over the members. Return "
        "tensors, alone or in tuples, lists or dicts, or export with torch.export."
    )
