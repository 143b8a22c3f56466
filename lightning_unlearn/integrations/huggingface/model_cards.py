"""The model cards of sentence-transformers, which quote the rows that the Trainer was given."""

from pathlib import Path

from torch import nn

from lightning_unlearn.store import Store

NOTE = (
    "A model card (README.md) that sentence-transformers wrote earlier may quote the erased rows. "
    "Those that this Trainer saved are listed with their weights. Look at any other yourself."
)


def quotes_rows(model: nn.Module) -> bool:
    return hasattr(model, "model_card_data")


def card_files(model: nn.Module, folder: Path) -> list[Path]:
    """The card, and the pictures and sounds that it shows."""
    files = [folder / "README.md", *folder.glob("assets/*")] if quotes_rows(model) else []
    return [path for path in files if path.is_file()]


def drop_quotes(model: nn.Module, store: Store) -> None:
    """Once anything is erased. The quotes were chosen from all rows, and do not name their ids."""
    if not (quotes_rows(model) and store.erasures.all().bars_anything):
        return
    card = vars(model)["model_card_data"]
    card.widget, card.label_example_list = [], []
    card.usage_examples = card.usage_examples_display = card.similarities = None
    for dataset in (*card.train_datasets, *card.eval_datasets):
        for key in ("examples", "examples_table", "stats", "stats_table"):
            dataset.pop(key, None)
