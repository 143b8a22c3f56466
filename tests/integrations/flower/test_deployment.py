"""The example app on a real SuperLink with real SuperNodes."""

import runpy

import pytest
import torch

from lightning_unlearn import Store, load, verify, weights_hash
from lightning_unlearn.federated import Federation
from tests.integrations.flower.deployment import ROOT, Deployment

APP = ROOT / "examples/flower"


@pytest.fixture
def deployment(tmp_path):
    made = Deployment(tmp_path)
    try:
        made.start(nodes=2)
        yield made
    finally:
        made.stop()


def test_flower_and_one_process_agree_before_and_after_a_client_leaves(deployment):
    example = runpy.run_path(str(APP / "digits_app.py"))

    def in_one_process(*numbers):
        torch.manual_seed(0)
        clients = {number: example["share"](number, 2) for number in numbers}
        federation = Federation(
            example["Classifier"](), clients, str(numbers), trainer_options={"accelerator": "cpu"}
        )
        federation.fit(2)
        return weights_hash(federation.model)

    def on_flower():
        return weights_hash(load("unlearn", example["Classifier"]()))

    printed = deployment.run(APP, "clients=2")
    assert "[ROUND 2/2] 2 clients" in printed, deployment.logs()
    assert on_flower() == in_one_process(0, 1)

    printed = deployment.run(APP, "clients=2 leaving=1")
    assert "Done (request 1)" in printed, deployment.logs()
    assert on_flower() == in_one_process(0)
    store = Store("unlearn")
    assert [each.verdict for each in store.trace(subjects=[0, 1])] == ["trained", "clean"]
    assert verify(store.requests()[0].receipts[0], subjects=[1]).ok
