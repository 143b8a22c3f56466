"""FSDP on two processes. Starting them is dear, so each launch makes many checks."""

import pytest

from tests.processes import split_checks as checks
from tests.processes.ranks import on_ranks
from tests.processes.split_models import Splitting

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["fsdp2", "fsdp1"])
def test_a_sharded_fit_then_a_request_equals_its_twin(kind):
    on_ranks(2, checks.a_fit_and_its_requests, Splitting(kind))
