"""The method and the goal that take the base under an adapter for their reference."""

import copy
import shutil

import peft
import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from lightning_unlearn import (
    LineageCallback,
    Store,
    UnlearnError,
    UnlearnLoop,
    verify,
    weights_hash,
)
from lightning_unlearn.integrations.huggingface import HFModule
from lightning_unlearn.methods import NPO, Context, Distillation, MatchBase
from tests.integrations.huggingface.tiny import (
    ADA,
    OTHERS,
    ROWS,
    llama,
    module,
    nll,
    tokenizer,
    trainer,
)


def recording(store="store", epochs=1, **options):
    return trainer(LineageCallback(store, ids="id", subjects="person", **options), epochs=epochs)


def adapted(model=None, **options):
    settings = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model or llama(), peft.LoraConfig(**settings))


@pytest.fixture(scope="module")
def _store(tmp_path_factory):
    # At a higher rate the fit is chaotic, and ends elsewhere on each processor.
    folder, tuned = tmp_path_factory.mktemp("store"), module(lora=8, lr=0.01)
    recording(folder, epochs=40).fit(tuned, tuned.loader(ROWS, len(ROWS)))
    return folder


@pytest.fixture
def erase(_store, task):
    """Serves a request on a model whose adapter alone learned every answer."""
    shutil.copytree(_store, "store")

    def serve(method):
        data = {"model": module(lora=8, lr=0.01), "train_dataloaders": task.loader(ROWS, 15)}
        return recording().unlearn(subjects="ada", method=method, **data)

    return serve


@pytest.mark.parametrize(
    "options", [{}, {"use_dora": True}, {"modules_to_save": ["norm"]}], ids=["lora", "dora", "norm"]
)
def test_the_loss_is_the_divergence_from_a_second_model_without_an_adapter(options, task):
    model, base, divergences = adapted(**options), llama(), []
    with torch.no_grad():
        for weight in filter(lambda p: p.requires_grad, model.parameters()):
            weight.mul_(0.7)
    next(p for p in model.parameters() if p.requires_grad).requires_grad = False
    for row in task.encode(ADA):
        ids, answer = torch.tensor([row["input_ids"]]), sum(n >= 0 for n in row["labels"])
        p, q = (own(ids).logits[0, -answer - 1 : -1].softmax(-1) for own in (base, model))
        p, q = Categorical(p), Categorical(q)
        divergences += ((kl_divergence(p, q) + kl_divergence(q, p)) / 2).tolist()
    [forget], flags = task.loader(ADA), [p.requires_grad for p in model.parameters()]
    loss = Distillation(alpha=0, gamma=2).loss(Context(model, [forget], task=task), forget, None)
    assert loss.item() == pytest.approx(2 * sum(divergences) / len(divergences), rel=1e-4)
    assert loss.requires_grad and [p.requires_grad for p in model.parameters()] == flags


# Whether NPO stays within the default guard hangs on how a version of transformers draws weights.
@pytest.mark.parametrize(
    "method", ["distillation", NPO(goal=MatchBase(0.3), max_utility_drop=None)], ids=["kl", "npo"]
)
def test_the_answers_get_their_share_of_the_bases_loss_without_held_out_data(method, erase, task):
    result, share = erase(method), MatchBase().share if isinstance(method, str) else 0.3
    assert (result.status, result.guarantee) == ("done", "approximate") and verify(result).ok
    assert "never saw the samples" in result.receipt.read_text()
    model = result.model.model.eval()
    assert (nll(model, task, ADA) >= 0.999 * share * nll(llama(), task, ADA)).all()
    assert nll(model, task, OTHERS).mean() < 0.3 * nll(llama(), task, OTHERS).mean()
    assert weights_hash(copy.deepcopy(model).unload()) == weights_hash(llama())


def test_a_base_that_knows_the_answers_is_no_reference(memorised, task):
    model = adapted(memorised, init_lora_weights=True)
    data = {"model": model, "task": task, "forget": task.loader(ADA), "retain": task.loader(OTHERS)}
    before = weights_hash(model)
    with pytest.raises(UnlearnError, match="the base may know them"):
        UnlearnLoop(trainer()).run(method="distillation", **data)
    blind = Distillation(goal=lambda _, metrics: metrics["forget_loss"] > 1, max_steps=2)
    assert UnlearnLoop(trainer()).run(method=blind, **data).status == "target_missed"
    assert weights_hash(model) == before


def test_a_base_that_the_data_reached_is_refused_and_a_later_result_is_merged_too(task):
    parent = module()
    recording(name="parent").fit(parent, parent.loader(ADA))
    child, fitted = HFModule(parent.model, tokenizer(), lora=2, lr=0.02), recording()
    fitted.fit(child, child.loader(ROWS))
    with pytest.raises(UnlearnError, match="has reached"):
        fitted.unlearn(subjects="ada", method="distillation")
    assert Store("store").requests() == []

    # This merges the adapter, and with it all that the adapter learned of bo.
    fitted.unlearn(subjects="ada", method=NPO(goal=None, max_steps=1))
    with pytest.raises(UnlearnError, match="has reached"):
        fitted.unlearn(subjects="bo", method="distillation")
    before = nll(child.model.eval(), task, OTHERS[:3]).mean()
    fitted.unlearn(subjects="bo", method=NPO(alpha=0, goal=None, max_steps=2))
    with child.model.disable_adapter():
        assert nll(child.model.eval(), task, OTHERS[:3]).mean() > before


def test_a_head_that_was_trained_taints_the_base_and_a_second_fit_of_the_adapter_does_not(task):
    data = {"subjects": "ada", "train_dataloaders": task.loader(ROWS, 18)}
    with_head = module(lora=2)
    with_head.model.get_output_embeddings().requires_grad_(True)
    recording("head").fit(with_head, data["train_dataloaders"])
    with pytest.raises(UnlearnError, match=r"has reached '\S*lm_head.weight'"):
        recording("head").unlearn(method="distillation", model=module(lora=2), **data)

    twice = module(lora=8)
    for _ in range(2):
        recording(epochs=15).fit(twice, data["train_dataloaders"])
    method = Distillation(max_utility_drop=None)
    assert recording().unlearn(method=method, model=twice, **data).status == "done"


def test_a_model_that_trains_more_than_an_adapter_is_refused(task):
    with_head = adapted()
    with_head.get_output_embeddings().requires_grad_(True)
    for model, method, message in [
        (llama(), Distillation(lora_rank=2), "Distillation takes .* has no such adapter"),
        (llama(), NPO(goal="match_base"), "goal='match_base' takes .* has no such adapter"),
        (with_head, Distillation(), r"trains '\S*lm_head.weight' besides"),
        (adapted(llama(mlp_bias=True), bias="lora_only"), Distillation(), "base_layer.bias"),
        (adapted(init_lora_weights="pissa"), Distillation(), "init_lora_weights='pissa'"),
    ]:
        with pytest.raises(UnlearnError, match=message):
            method.check(Context(model, task.loader(ADA), task.loader(OTHERS), task=task))
    with pytest.raises(UnlearnError, match="share=0 is no share"):
        MatchBase(0)
