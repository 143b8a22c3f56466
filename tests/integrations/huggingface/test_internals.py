"""What is relied on in transformers, PEFT and datasets. A failure names what an upgrade changed."""

from importlib import import_module
from pathlib import Path

import huggingface_hub
import peft
import torch
import transformers
from datasets import load_from_disk

from lightning_unlearn._runtime.patches import patched
from lightning_unlearn.integrations.huggingface import internals
from lightning_unlearn.methods._approximate.pretrained import weight_files
from tests.integrations.huggingface.test_datasets import cached
from tests.integrations.huggingface.test_trainer import build, data
from tests.integrations.huggingface.tiny import ROWS, llama


def test_a_hook_can_find_its_trainer():
    class Finder(transformers.TrainerCallback):
        def on_init_end(self, args, state, control, **kwargs):
            self.found = internals.calling_trainer()

    finder = Finder()
    trainer = transformers.Trainer(llama(), build().args, callbacks=[finder])
    assert finder.found is trainer, "Trainer.__init__ no longer calls on_init_end itself."
    assert internals.calling_trainer() is None


def test_the_trainer_says_which_columns_it_keeps():
    trainer = build(store=None)
    assert internals.kept_columns(trainer) == []
    trainer.get_train_dataloader()
    kept = internals.kept_columns(trainer)
    assert "input_ids" in kept and "id" not in kept, "Trainer._signature_columns has changed."


def test_the_trainer_can_be_made_to_drop_its_persistent_loaders():
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    trainer = build(store=None, val=data(), **workers)
    trainer.get_eval_dataloader()
    with patched(trainer, eval_dataset=data(ROWS[:2]), **internals.fresh_loaders()):
        rows = len(trainer.get_eval_dataloader().dataset)
    assert rows == 2, "The Trainer no longer keeps its loaders in _eval_dataloaders."


def test_a_checkpoint_is_written_through_save_model_with_the_optimiser_beside_it():
    trainer, folders = build(store=None, save_strategy="epoch"), []
    with patched(trainer, save_model=lambda folder, **_: folders.append(_made(folder))):
        trainer.train()
    assert len(folders) == 1, "Checkpoints are no longer written through Trainer.save_model."
    assert (folders[0] / "optimizer.pt").is_file(), "The optimiser's file has moved."


def _made(folder):
    Path(folder).mkdir(parents=True)
    return Path(folder)


def test_loggers_are_told_from_other_callbacks():
    logger = object.__new__(transformers.integrations.TensorBoardCallback)
    assert internals.is_logger(logger), "Loggers have left transformers.integrations."
    assert not internals.is_logger(transformers.EarlyStoppingCallback())


def test_a_model_can_be_built_without_drawing_its_weights():
    torch.manual_seed(0)
    seeded = torch.get_rng_state()
    with internals.no_init_weights():
        llama(seed=0)
    assert torch.equal(torch.get_rng_state(), seeded), "no_init_weights has changed."


def test_caches_are_told_from_saved_data():
    rows = cached(ROWS)
    mapped = rows.map(lambda row: {"size": 1})
    rows.save_to_disk("saved")
    built, made, saved = (
        internals.is_cache_file(Path(own.cache_files[0]["filename"]))
        for own in (rows, mapped, load_from_disk("saved"))
    )
    assert built, "load_dataset names its cache files otherwise."
    assert made, "Dataset.map names its cache files otherwise."
    assert not saved, "save_to_disk lays its folder out otherwise."


def test_every_file_of_saved_weights_is_found():
    adapted = peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["v_proj"]))
    adapted.save_pretrained("adapter")
    llama().save_pretrained("whole")
    llama().save_pretrained("shards", max_shard_size="20KB", variant="fp16")
    for name in ("adapter", "whole", "shards"):
        written = sorted(Path(name).glob("*.safetensors"))
        found = weight_files(Path(name), adapter=name == "adapter")
        assert found == written != [], f"save_pretrained names its files otherwise: {written}."


def test_a_lora_layer_can_be_merged_for_good():
    model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["v_proj"]))
    layer = next(m for m in model.modules() if isinstance(m, peft.tuners.lora.LoraLayer))
    assert isinstance(layer, peft.tuners.tuners_utils.BaseTunerLayer)
    assert "base_layer.weight" in layer.state_dict(), "A LoRA layer names its base otherwise."
    layer.merge()
    layer.merged_adapters.clear()
    assert not layer.merged, "LoraLayer.merged no longer follows merged_adapters."


def test_map_can_be_spared_its_cache_and_the_hash_of_its_function():
    class Function:
        def __call__(self, row):
            return {"n": 1}

        def __reduce__(self):
            hashed.append(self)
            return str, ()

    hashed = []
    data().save_to_disk("rows")
    with internals.without_dataset_cache():
        assert load_from_disk("rows").map(Function())[0]["n"] == 1
    assert not list(Path("rows").glob("cache-*"))
    assert not hashed, "map no longer names its result with update_fingerprint."


def test_the_trainers_uploads_can_leave_files_out(monkeypatch):
    sent, module = [], import_module("transformers.trainer")
    owner = module if hasattr(module, "upload_folder") else module.hf_api()
    monkeypatch.setitem(vars(owner), "upload_folder", lambda **options: sent.append(options))
    trainer = build(store=None)
    trainer.hub_model_id, trainer.push_in_progress = "us/bot", None
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with internals.ignoring_in_uploads("store/*"):
        trainer.push_to_hub()
    assert "store/*" in sent[0]["ignore_patterns"], "The Trainer uploads in another way."
