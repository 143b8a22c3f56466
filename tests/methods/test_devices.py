"""Methods run on the Trainer's device and at its precision."""

import dataclasses

import pytest
import torch

from lightning_unlearn import weights_hash
from lightning_unlearn._lightning.tasks import ModuleTask
from lightning_unlearn.functional import orthograd_direction
from lightning_unlearn.methods import OrthoGrad, resolve_method
from tests.methods.cases import CLASS_ZERO, DATA, NAMES, Later, held_out, kept, rows
from tests.models import trainer

on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")]


class Noting(ModuleTask):
    def __init__(self):
        super().__init__()
        self.outputs = set()

    def loss(self, model, batch):
        outputs = model(batch[0])
        self.outputs.add((outputs.device.type, outputs.dtype))
        return torch.nn.functional.cross_entropy(outputs, batch[1])


@pytest.mark.parametrize(
    ("device", "precision", "dtype"),
    [
        ("cpu", "bf16-mixed", torch.bfloat16),
        ("cpu", "bf16-true", torch.bfloat16),
        ("cpu", "64-true", torch.float64),
        pytest.param("cuda", "16-mixed", torch.float16, marks=on_gpu),
        pytest.param("cuda", "bf16-mixed", torch.bfloat16, marks=on_gpu),
    ],
)
def test_precision(device, precision, dtype, trained):
    task = Noting()
    result = trainer(accelerator=device, devices=1, precision=precision).unlearn(
        method=OrthoGrad(goal="suppress"),
        model=trained,
        task=task,
        forget=rows(CLASS_ZERO),
        retain=rows(kept(CLASS_ZERO)),
        val_dataloaders=held_out(),
    )
    assert (result.status, result.details["path"]) == ("done", "factored")
    assert task.outputs == {(device, dtype)}
    assert result.weights_after == weights_hash(trained)
    inputs = DATA[CLASS_ZERO][0].to(trained.net[0].weight)
    assert (trained.eval()(inputs).argmax(1) == 0).float().mean() < 0.04


def test_a_miss_at_another_precision_leaves_the_weights_as_they_were(trained):
    before = weights_hash(trained)
    data = {"forget": rows(CLASS_ZERO), "retain": rows(kept(CLASS_ZERO))}
    method = OrthoGrad(goal="suppress", max_steps=1)
    result = trainer(precision="bf16-true").unlearn(method=method, model=trained, **data)
    assert result.status == "target_missed" and weights_hash(trained) == before


@pytest.mark.parametrize("name", [pytest.param(name, marks=on_gpu) for name in NAMES])
def test_every_method_on_a_gpu(name, later):
    task, state = Noting(), torch.cuda.get_rng_state()
    method = dataclasses.replace(resolve_method(name), goal="suppress")
    on_device = Later(later.store, accelerator="cuda", devices=1)
    result = on_device.unlearn(CLASS_ZERO, method=method, task=task)
    assert result.status == "done" and task.outputs == {("cuda", torch.float32)}
    assert result.model.device.type == "cpu" and later.published() == result.weights_after
    assert torch.equal(torch.cuda.get_rng_state(), state)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=on_gpu)])
def test_the_direction_on_a_gpu_is_the_one_on_the_cpu(device, trained):
    batches = DATA[:20], DATA[20:50]
    expected = orthograd_direction(trained, Noting().loss, *batches)
    moved = ([field.to(device) for field in batch] for batch in batches)
    found = orthograd_direction(trained.to(device), Noting().loss, *moved)
    torch.testing.assert_close(found, expected, check_device=False, atol=1e-5, rtol=1e-3)
