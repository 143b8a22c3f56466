"""Ways in which a row can reach a Trainer's model without being in its dataset."""

import pytest
import torch
import transformers
from torch.utils.data import DataLoader

from lightning_unlearn import UnlearnError
from lightning_unlearn.integrations.huggingface.trainer import redo
from tests.integrations.huggingface.pipelines import bits, plain, run, small
from tests.integrations.huggingface.tiny import OTHERS, ROWS, WORDS


def test_what_a_callback_kept_from_the_first_training_is_gone():
    class Smoothing(transformers.TrainerCallback):
        def __init__(self):
            self.heads = []

        def on_step_end(self, args, state, control, model, **kwargs):
            self.heads.append(model.lm_head.weight.detach().clone())

        def on_train_end(self, args, state, control, model, **kwargs):
            model.lm_head.weight.data = torch.stack(self.heads).mean(0)

    result = run(plain(small(), ROWS, "model", callbacks=[Smoothing()])).unlearn(subjects="ada")
    assert result.weights_after == bits(run(plain(small(), OTHERS, callbacks=[Smoothing()])))


def test_a_start_that_was_computed_from_the_rows_is_checked_only_when_built_anew():
    def script(rows, name=None):
        model = small()
        seen = sum(row["person"] == "ada" for row in rows)
        model.lm_head.weight.data[WORDS.index("ada")] += seen / 100
        return plain(model, rows, name)

    twin = bits(run(script(OTHERS)))
    assumed = run(script(ROWS, "one")).unlearn(subjects="ada")
    assert assumed.isolation == "assumed" and assumed.weights_after != twin
    checked = script(OTHERS, "one").unlearn(subjects="ada")
    assert (checked.isolation, checked.weights_after) == ("checked", twin)


class Rebuilding(transformers.Trainer):
    def get_train_dataloader(self):
        rows = self.train_dataset.remove_columns(["id", "person"])
        return DataLoader(rows, 4, shuffle=True, collate_fn=self.data_collator)


class Stale(Rebuilding):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.built = super().get_train_dataloader()

    def get_train_dataloader(self):
        return self.built


def test_a_loader_of_its_own_has_to_follow_the_dataset():
    result = run(plain(small(), ROWS, "model", kind=Rebuilding)).unlearn(subjects="ada")
    assert result.weights_after == bits(run(plain(small(), OTHERS, kind=Rebuilding)))
    with pytest.raises(UnlearnError, match=r"Stale\.get_train_dataloader .* does not follow"):
        plain(small(), OTHERS, "other", kind=Stale).train()


def test_the_batch_size_that_was_found_is_used_again_and_told():
    def script(rows, room, name=None):
        class Cramped(transformers.Trainer):
            def training_step(self, model, inputs, *args):
                if len(inputs["labels"]) > room:
                    raise RuntimeError("CUDA out of memory.")
                return super().training_step(model, inputs, *args)

        return plain(small(), rows, name, kind=Cramped, auto_find_batch_size=True)

    run(script(ROWS, 6, "model"))
    result = script(OTHERS, 99, "model").unlearn(subjects="ada")
    assert result.weights_after == bits(run(script(OTHERS, 6)))
    assert result.isolation == "assumed" and "The batch size is 6" in " ".join(result.notes)


def test_a_retraining_tells_of_other_threads_and_asks_for_deterministic_kernels(monkeypatch):
    class Watch(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            asked.append(torch.are_deterministic_algorithms_enabled())

    asked, threads, ask = [], torch.get_num_threads(), redo.deterministic_kernels
    # It asks only on a GPU.
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    monkeypatch.setattr(redo, "deterministic_kernels", lambda _: ask(torch.device("cuda")))
    trainer = run(plain(small(), ROWS, "model", callbacks=[Watch()]))
    torch.set_num_threads(threads + 1)
    try:
        with pytest.warns(UserWarning, match="threads"):
            trainer.unlearn(subjects="ada")
    finally:
        torch.set_num_threads(threads)
    assert asked[-1] and not torch.are_deterministic_algorithms_enabled()


def test_a_retraining_that_fails_leaves_the_old_weights():
    class Failing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if "request-" in args.output_dir:
                raise OSError("The machine went away.")

    trainer = run(plain(small(), ROWS, "model", callbacks=[Failing()]))
    before = bits(trainer)
    with pytest.raises(OSError, match="went away"):
        trainer.unlearn(subjects="ada")
    assert bits(trainer) == before
    assert trainer.unlearn(subjects="ada", dry_run=True).weights_before == before
