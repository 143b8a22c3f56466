"""What the commands read: models, tokenizers, and a method's settings."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.methods import Method, Suppress, resolve_method
from lightning_unlearn.mpu.architectures import transformers
from lightning_unlearn.mpu.messages import COPY, read_message

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_TOKENIZER = "tokenizer.json"


def load_model(source: Path | str) -> "PreTrainedModel":
    """One's own model or a public one. The other side's copies never come through here."""
    try:
        model, report = transformers().AutoModelForCausalLM.from_pretrained(
            source, trust_remote_code=False, output_loading_info=True
        )
    except UnlearnError:
        raise
    except Exception as error:
        raise UnlearnError(
            f"{source} holds no language model that loads ({error}). Give a folder that "
            "save_pretrained wrote."
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise UnlearnError(
            f"{source} has no weights for {some(missing)}. Save the whole language model, with "
            "its head."
        )
    return model


def own_tokenizer(folder: Path) -> "PreTrainedTokenizerBase | None":
    """The tokenizer beside one's own model, if there is one."""
    if not any((folder / name).is_file() for name in (_TOKENIZER, "tokenizer_config.json")):
        return None
    return _tokenizer(transformers().AutoTokenizer, folder)


def tokenizer_of_copies(folder: Path) -> "PreTrainedTokenizerBase":
    """Read as plain ``tokenizer.json``, whichever class the server's files name."""
    first = read_message(COPY, folder)[0]
    if _TOKENIZER not in first.files:
        raise UnlearnError(f"The copies in {folder} have no {_TOKENIZER}. Pass --tokenizer DIR.")
    first.check_files()
    return _tokenizer(transformers().PreTrainedTokenizerFast, first.folder)


def method_from(name: str, settings: Sequence[str]) -> Method:
    """Each setting is ``NAME=VALUE``, with a value in JSON or a bare word."""
    method = resolve_method(name)
    known = [field.name for field in dataclasses.fields(method)]
    values = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        key = key.strip().replace("-", "_")
        if not equals or key not in known:
            raise UnlearnError(
                f"--set {setting!r} is no setting of {name!r}. Give NAME=VALUE, with one of "
                f"{some(known, len(known))}."
            )
        try:
            values[key] = None if text.lower() == "none" else json.loads(text)
        except ValueError:
            values[key] = text
    if isinstance(goal := values.get("goal"), dict):
        if goal.keys() - {"loss", "remaining"} or {*map(type, goal.values())} - {int, float}:
            raise UnlearnError(f"goal={goal!r} is unknown. Give numbers for loss and remaining.")
        values["goal"] = Suppress(**goal)
    return dataclasses.replace(method, **values)


def _tokenizer(kind: Any, folder: Path) -> "PreTrainedTokenizerBase":
    try:
        return kind.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:
        raise UnlearnError(
            f"The tokenizer in {folder} does not load ({error}). Save it again."
        ) from error
