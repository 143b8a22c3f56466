"""Exports of a sharded model give the ensemble, and need nothing of this package."""

import subprocess
import sys
from typing import NamedTuple

import lightning as L
import onnxruntime
import pytest
import torch
from torch import Tensor, nn

from lightning_unlearn import UnlearnError
from tests.sisa.by_hand import X, close, fitted

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Scores(NamedTuple):
    logits: Tensor
    classes: Tensor


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(6, 6).requires_grad_(False)
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(6, 3))
        self.shift = nn.Parameter(torch.zeros(3))

    def forward(self, x: Tensor) -> Scores:
        logits = self.head(self.base(x)) + self.shift
        return Scores(logits, logits.argmax(1))


class Nested(Classifier):
    def forward(self, x, mask: Tensor | None = None, scale: float = 2.0):
        logits = self.head(x) * scale
        return {"all": [logits, -logits]}, None if mask is None else logits * mask


def same(output, expected):
    return all(close(torch.as_tensor(a), b) for a, b in zip(output, expected, strict=True))


def median(stacked):
    return stacked.median(0).values


@pytest.mark.parametrize("aggregate", ["mean", "probs", "vote", median])
def test_torchscript_and_torch_export(aggregate):
    model = fitted(Classifier(), aggregate)
    rows = {"x": {0: torch.export.Dim("rows")}}
    exports = [
        model.to_torchscript(),
        torch.jit.script(model.shard_ensemble),
        model.to_torchscript(method="trace", example_inputs=X),
        torch.export.export(model, (X,), dynamic_shapes=rows).module(),
    ]
    for export in exports:
        assert same(export(X[:4]), model(X[:4]))
    assert close(exports[0](X).logits, model(X).logits)


def test_a_script_keeps_the_signature_and_the_structure():
    model = fitted(Nested())
    script = model.to_torchscript()
    assert script(X)[1] is None
    assert same(script(X)[0]["all"], model(X)[0]["all"])
    assert close(script(X, X[:, :3], scale=3.0)[1], model(X, X[:, :3], scale=3.0)[1])
    with pytest.raises(UnlearnError, match="Define it with def"):
        fitted(Classifier(), lambda stacked: stacked[0]).to_torchscript()


@pytest.mark.parametrize(
    ("aggregate", "dynamo"),
    [("probs", False), ("vote", False), pytest.param("probs", True, marks=pytest.mark.slow)],
)
def test_onnx(aggregate, dynamo):
    onnxruntime.disable_telemetry_events()
    model = fitted(Classifier(), aggregate)
    shapes = {"dynamic_axes": {"x": {0: "rows"}}}
    if dynamo:
        shapes = {"dynamic_shapes": {"x": {0: torch.export.Dim("rows")}}}
    model.to_onnx("model.onnx", X, input_names=["x"], dynamo=dynamo, **shapes)
    outputs = onnxruntime.InferenceSession("model.onnx").run(None, {"x": X[:4].numpy()})
    assert same(outputs, model(X[:4]))


@pytest.mark.exhaustive
def test_the_files_run_where_neither_this_package_nor_lightning_can_be_imported():
    model = fitted(Classifier(), "probs")
    model.to_torchscript("script.pt")
    torch.save((X, model(X).logits), "rows.pt")
    program = """
import sys, torch
sys.modules.update(lightning_unlearn=None, lightning=None)
x, expected = torch.load("rows.pt")
assert torch.allclose(torch.jit.load("script.pt")(x)[0], expected, atol=1e-5)
assert torch.allclose(torch.export.load("program.pt2").module()(x), expected, atol=1e-5)
"""

    class Logits(Classifier):
        def forward(self, x):
            return super().forward(x).logits

    (plain := Logits()).load_state_dict(model.state_dict())
    torch.export.save(torch.export.export(plain, (X,)), "program.pt2")
    subprocess.run([sys.executable, "-c", program], check=True)
