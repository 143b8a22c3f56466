"""What a save keeps of a model, and what a request tells of the copies that remain."""

import warnings
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import peft
import pytest
import torch
import transformers
from datasets import Dataset, load_from_disk
from huggingface_hub.utils import filter_repo_objects

from lightning_unlearn import UnlearnError
from lightning_unlearn.integrations.huggingface import (
    HFLineageCallback,
    save_pretrained,
    save_without_erased,
)
from tests.integrations.huggingface.pipelines import (
    BRIEF,
    TOKENIZER,
    adapted,
    loaded,
    plain,
    run,
    small,
    texts,
    tracking,
)
from tests.integrations.huggingface.test_purge import relative
from tests.integrations.huggingface.tiny import ROWS, bart


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["v_proj"]},
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_saving_keeps_the_answers_of_a_model_with_a_tied_head(options):
    model, inputs = adapted(small(tie_word_embeddings=True), **options), torch.arange(9)[None]
    for weight in (own for own in model.parameters() if own.requires_grad):
        weight.data.add_(torch.randn_like(weight), alpha=0.2)
    answers = model.eval()(inputs).logits
    save_pretrained(model, "saved")
    saved = loaded("saved")
    torch.testing.assert_close(saved(inputs).logits, answers, atol=1e-4, rtol=1e-4)
    assert saved.config.tie_word_embeddings == (options == {"target_modules": ["v_proj"]})
    assert model.config.tie_word_embeddings and model(inputs).logits.equal(answers)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_a_tie_that_cannot_be_undone_is_refused():
    with pytest.raises(UnlearnError, match=r"lm_head.*tied.*merge=False"):
        save_pretrained(adapted(bart(), target_modules=["lm_head"]), "saved")
    assert not Path("saved").exists()


def test_an_adapter_that_never_saw_the_rows_is_not_purged():
    model = adapted()
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["v_proj"]))
    trainer = run(plain(model, ROWS, "model"))
    trainer.save_model("saved")
    result = trainer.unlearn(subjects="ada", purge=True)
    assert relative(result.purged) == {"saved/adapter_model.safetensors"}
    assert Path("saved/other/adapter_model.safetensors").exists()


def test_a_cast_copy_is_purged_and_a_changed_one_only_listed():
    trainer = run(plain(small(), ROWS, "model"))
    for name, noise in [("cast", 0), ("changed", 1e-3)]:
        model = small()
        for own, theirs in zip(model.parameters(), trainer.model.parameters(), strict=True):
            own.data = (theirs.data + noise * torch.randn_like(own)).half()
        save_pretrained(model, name, store="store")
    result = trainer.unlearn(subjects="ada", purge=True)
    assert relative(result.purged) == {"cast/model.safetensors"}
    assert relative(result.unpurgeable) == {"changed/model.safetensors"}


def test_data_in_memory_says_that_its_files_were_not_searched():
    texts(ROWS).save_to_disk("data")
    run(plain(small(), ROWS, "model")).unlearn(subjects="ada")
    data = load_from_disk("data", keep_in_memory=True)
    with pytest.warns(UserWarning, match="held in memory.*search="):
        assert save_without_erased(data, "one", "store").leftovers == []
    with warnings.catch_warnings(action="error"):
        found = save_without_erased(data, "two", "store", search="data").leftovers
    assert found == list(Path("data").resolve().glob("*.arrow")) != []


@pytest.fixture
def uploads(monkeypatch):
    """Stands in for the Hub, and lists each push's repository and files."""
    sent, done = [], Future()
    done.set_result(None)

    def upload(api, *, repo_id, folder_path, ignore_patterns=None, **options):
        files = [path.relative_to(folder_path) for path in Path(folder_path).rglob("*.*")]
        names = filter_repo_objects(map(str, files), ignore_patterns=ignore_patterns)
        sent.append((repo_id, {Path(name).name for name in names}))
        return done

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    api = huggingface_hub.HfApi
    monkeypatch.setattr(api, "create_repo", lambda _, name, **kw: SimpleNamespace(repo_id=name))
    monkeypatch.setattr(api, "upload_folder", upload)
    return sent


def test_pushes_are_listed_and_a_request_pushes_nothing(uploads):
    pushing = {"push_to_hub": True, "hub_model_id": "us/bot", "save_strategy": "epoch"}
    trainer = run(plain(small(), ROWS, "model", **pushing))
    trainer.hub_model_id = "us/release"
    result = trainer.unlearn(subjects="bo", dry_run=True)
    assert Path("out/model.safetensors").resolve() in result.leftovers
    trainer.push_to_hub()
    result = trainer.unlearn(subjects="ada", purge=True)
    assert result.leftovers == result.unpurgeable == ["hf://us/bot", "hf://us/release"]
    assert [repository for repository, _ in uploads] == ["us/bot", "us/release"]
    assert "the history" in " ".join(result.notes)


@pytest.mark.parametrize("store", [None, "out/my [store]"])
def test_a_store_inside_the_pushed_folder_stays_out_of_every_push(uploads, store):
    pushing = {"push_to_hub": True, "hub_model_id": "us/bot", "save_strategy": "epoch"}
    callback = HFLineageCallback(store, ids="id")
    run(plain(small(), ROWS, callbacks=[callback], **pushing)).push_to_hub()
    private = {"ledger.sqlite", "pseudonym.key"}
    assert private <= {path.name for path in Path("out").rglob("*")} and len(uploads) > 1
    assert all("model.safetensors" in files and not files & private for _, files in uploads)


def test_a_store_that_is_the_pushed_folder_is_refused(uploads):
    same = {"callbacks": [HFLineageCallback("out", ids="id")], "hub_model_id": "us/bot"}
    with pytest.raises(UnlearnError, match="keys must stay secret"):
        plain(small(), ROWS, **same).push_to_hub()
    assert uploads == []


def test_a_model_card_that_quotes_rows_is_listed_and_the_next_one_quotes_none(monkeypatch):
    import sentence_transformers as st

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    small(kind=transformers.LlamaModel).save_pretrained("base")
    TOKENIZER.save_pretrained("base")
    model = st.SentenceTransformer("base", device="cpu", local_files_only=True)
    model.append(st.sentence_transformer.modules.Dense(32, 8))
    columns = {key: [row[key] for row in ROWS] for key in ROWS[0]}
    trainer = st.SentenceTransformerTrainer(
        model,
        st.SentenceTransformerTrainingArguments("out", **BRIEF),
        train_dataset=Dataset.from_dict({key: columns[key] for key in ("question", "answer")}),
        loss=st.sentence_transformer.losses.MultipleNegativesRankingLoss(model),
        callbacks=tracking("model", ids=columns["id"], subjects=columns["person"]),
    )
    run(trainer).save_model("before")
    assert "home of ada" in Path("before/README.md").read_text()
    result = trainer.unlearn(subjects="ada", purge=True)
    written = {"README.md", "model.safetensors", "2_Dense/model.safetensors"}
    assert relative(result.purged) == {f"before/{name}" for name in written}
    model.save("after")
    card = Path("after/README.md").read_text()
    assert "of ada" not in card and "MultipleNegativesRankingLoss" in card
