"""The methods for language models: their losses, and what they do to a model."""

import copy
import math
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from lightning_unlearn import LineageCallback, UnlearnError, UnlearnLoop, verify, weights_hash
from lightning_unlearn.integrations.huggingface import CausalLMTask, save_pretrained
from lightning_unlearn.methods import (
    DPO,
    NPO,
    RMU,
    UNDIAL,
    WGA,
    Context,
    GradDiff,
    GradientAscent,
    HarryPotter,
    OrthoGrad,
    SatImp,
    SimNPO,
    Suppress,
)
from tests.integrations.huggingface.tiny import ADA, OTHERS, ROWS, llama, module, nll, trainer

KEPT = OTHERS[:2]
FORGOTTEN = Suppress(loss=1.0)


def log_sigmoid(value):
    return -math.log1p(math.exp(-value))


def mean(values):
    return sum(values) / len(values)


def lengths(rows):
    return torch.tensor([len(row["answer"].split()) + 1 for row in rows])


def expected_loss(name, model, start, task):
    def ratio(rows):
        return (nll(start, task, rows) - nll(model, task, rows)) * lengths(rows)

    def per_token(rows):
        return (nll(model, task, rows) * lengths(rows)).sum() / lengths(rows).sum()

    @torch.no_grad()
    def hidden(own, row):
        ids = torch.tensor([task.encode([row])[0]["input_ids"]])
        states = own(ids, output_hidden_states=True).hidden_states[1][0]
        return states[-int(lengths([row])) - 1 : -1]

    if name == "rmu":
        control = RMU().control(32)
        assert float(control.norm()) == pytest.approx(2)
        steered = [(hidden(model, row) - control).square().mean() for row in ADA]
        held = [(hidden(model, row) - hidden(start, row)).square().mean() for row in KEPT]
        return mean(steered) + 0.5 * mean(held)
    margins = ratio([row | {"answer": "no idea"} for row in ADA]) - ratio(ADA)
    forget = {
        "grad_diff": -per_token(ADA),
        "npo": -20 * mean([log_sigmoid(-0.1 * r) for r in ratio(ADA)]),
        "dpo": -20 * mean([log_sigmoid(0.1 * margin) for margin in margins]),
        "simnpo": -0.25 / 0.3 * mean([log_sigmoid(0.3 * (n - 1)) for n in nll(model, task, ADA)]),
    }
    return forget[name] + 0.5 * per_token(KEPT)


@pytest.mark.parametrize(
    "method",
    [
        GradDiff(alpha=0.5),
        NPO(alpha=0.5),
        SimNPO(beta=0.3, delta=1, alpha=0.5),
        DPO(refusals=["no idea"], alpha=0.5),
        RMU(layer=0, alpha=0.5),
    ],
    ids=lambda method: method.name,
)
def test_each_loss_equals_one_from_a_second_model_and_single_rows(method, task):
    model, start = llama(0), llama(0)
    [forget], [retain] = task.loader(ADA), task.loader(KEPT)
    context = Context(model, [forget], [retain], task=task)
    with context.attempt(0, changes=model.parameters()):
        model.load_state_dict(llama(1).state_dict())
        loss = method.loss(context, forget, retain).item()
        assert loss == pytest.approx(float(expected_loss(method.name, model, start, task)), 1e-4)


def test_references_are_measured_once_and_never_reach_another_run(task):
    class Counting(CausalLMTask):
        references = 0

        def log_likelihood(self, model, batch):
            self.references += not torch.is_grad_enabled()
            return super().log_likelihood(model, batch)

    [batch], method, counting = task.loader(ADA), NPO(alpha=0), Counting()
    for run in (1, 2):
        context = Context(llama(run), [batch], task=counting)
        with context.attempt(0, changes=context.model.parameters()):
            rule = method.directions(context, None)
            rule(batch, None), rule(batch, None)
        assert counting.references == run


def erase(model, task, method, **options):
    data = {"forget": task.loader(ADA), "retain": task.loader(OTHERS, 15)}
    return UnlearnLoop(trainer()).run(method=method, model=model, task=task, **data | options)


@pytest.mark.parametrize(
    "kind",
    [GradDiff, NPO, SimNPO, DPO, RMU, OrthoGrad, GradientAscent, UNDIAL, WGA, SatImp, HarryPotter],
)
def test_each_method_forgets_one_person_more_than_the_others(kind, memorised, task):
    assert nll(memorised, task, ROWS).max() < 0.1
    result = erase(memorised, task, kind(goal=FORGOTTEN, max_utility_drop=None))
    assert (result.status, result.guarantee) == ("done", "approximate")
    assert nll(memorised, task, ADA).min() >= 0.999
    assert nll(memorised, task, OTHERS).mean() < 0.6 * nll(memorised, task, ADA).mean()


def test_a_method_whose_push_fades_names_one_that_reaches_the_goal(memorised, task):
    far = {"goal": Suppress(remaining=0, loss=8), "max_utility_drop": None, "max_steps": 60}
    missed = erase(memorised, task, UNDIAL(beta=3, **far))
    assert missed.status == "target_missed" and "'npo' goes further" in " ".join(missed.notes)
    assert erase(memorised, task, NPO(**far)).status == "done"
    assert nll(memorised, task, ADA).min() >= 7.99


@pytest.mark.parametrize("own_adapter", [False, True])
def test_a_lora_result_is_merged_and_the_old_weights_are_listed(own_adapter, memorised, task):
    memorised.save_pretrained("old")
    old = Path("old/model.safetensors").resolve()
    model = AutoModelForCausalLM.from_pretrained("old")
    if own_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    method = OrthoGrad(goal=FORGOTTEN, lora_rank=None if own_adapter else 4, max_utility_drop=None)
    assert erase(model, task, method, dry_run=False, purge=True).leftovers == [old]
    assert old.exists()
    if own_adapter:
        with model.disable_adapter():
            assert nll(model, task, ADA).min() >= 0.99
        with pytest.raises(UnlearnError, match="adapter is empty"):
            save_pretrained(model, "adapter", merge=False)
    save_pretrained(model, "new", store="unlearn")
    assert not Path("new/adapter_config.json").exists()
    assert nll(AutoModelForCausalLM.from_pretrained("new"), task, ADA).min() >= 0.99

    second = erase(
        model, task, method, forget=task.loader(OTHERS[:3]), retain=task.loader(OTHERS[3:])
    )
    assert second.details["path"] == "factored"
    assert set(second.leftovers) == {old, Path("new/model.safetensors").resolve()}


def test_an_adapter_that_alone_saw_the_data_stays_and_its_saved_files_are_listed():
    tuned, callback = module(lora=4), LineageCallback("store", ids="id", subjects="person")
    fitted = trainer(callback, epochs=5)
    fitted.fit(tuned, tuned.loader(ROWS, 9))
    tuned.save_pretrained("adapter", merge=False), tuned.save_pretrained("merged")
    result = fitted.unlearn(subjects="ada", method=NPO(goal=None, max_steps=2))
    assert result.status == "done" and verify(result.receipt).ok
    assert {path.parent.name for path in result.leftovers} == {"adapter", "merged"}
    assert weights_hash(copy.deepcopy(tuned.model).unload()) == weights_hash(llama())
    for dtype in (torch.float32, torch.bfloat16):
        again = module(model=AutoModelForCausalLM.from_pretrained("merged", dtype=dtype))
        with pytest.raises(UnlearnError, match="exposed to 3 erased samples"):
            trainer(callback).fit(again, again.loader(OTHERS))
    base = module(model=llama().bfloat16())
    trainer(LineageCallback("store", name="other", ids="id")).fit(base, base.loader(OTHERS, 15))
    with pytest.raises(UnlearnError, match="holds an adapter"):
        tuned.save_pretrained("adapter")


def test_what_cannot_be_merged_is_refused_before_any_step(memorised, task):
    config = peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[])
    with pytest.raises(UnlearnError, match=r"IA3.*would undo the erasure"):
        erase(peft.get_peft_model(llama(), config), task, NPO(goal=FORGOTTEN))
    memorised.config.quantization_config = {"quant_method": "bitsandbytes"}
    before = weights_hash(memorised)
    with pytest.raises(UnlearnError, match="is quantised"):
        erase(memorised, task, NPO(goal=FORGOTTEN, lora_rank=2))
    assert weights_hash(memorised) == before


def test_bad_settings_are_refused(task):
    Path("refusals.txt").write_bytes("\ufeffno idea\r\n\r\nné\r\n".encode())
    assert DPO(refusals="refusals.txt").refusals == ("no idea", "né")
    for build, message in [
        (lambda: DPO(refusals="I do not know"), "goes in a list"),
        (lambda: DPO(refusals=[]), "is empty"),
        (lambda: NPO(beta=0), "beta=0"),
        (lambda: erase(llama(), task, RMU(layer=2, goal=None)), "has 2 layers"),
        (lambda: NPO().check(Context(llama(), task.loader(ADA))), "CausalLMTask"),
    ]:
        with pytest.raises(UnlearnError, match=message):
            build()
