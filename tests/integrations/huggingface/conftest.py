import copy

import pytest
import torch

from lightning_unlearn.integrations.huggingface import CausalLMTask
from tests.integrations.huggingface.tiny import ROWS, llama, tokenizer


@pytest.fixture(scope="session")
def task():
    return CausalLMTask(tokenizer())


@pytest.fixture(scope="session")
def _memorised(task):
    model, [batch] = llama(), task.loader(ROWS, len(ROWS))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(50):
        task.loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.fixture
def memorised(_memorised):
    """Knows every answer."""
    return copy.deepcopy(_memorised)
