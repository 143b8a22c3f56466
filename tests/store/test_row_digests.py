import numpy as np

from lightning_unlearn import Store
from lightning_unlearn.store import row_digests
from lightning_unlearn.store.roles import ROWS
from lightning_unlearn.store.row_digests import RowDigests
from tests.models import Rows, loader, seeded
from tests.sisa.fresh import ids_in, sharded


def test_a_request_rewrites_only_the_part_that_has_its_row(monkeypatch):
    def digests():
        [model] = store.models()
        files = {role: file for role, file in model.files.items() if role.startswith(ROWS)}
        return RowDigests.of(store, model, ROWS), files

    monkeypatch.setattr(row_digests, "_FEWEST_IN_A_PART", 10)
    (own := sharded()).fit(seeded(), loader(Rows()))
    store = Store("store")
    [before, old], gone = digests(), ids_in(store, 1, 1)[0]
    own.unlearn([gone])
    after, new = digests()
    assert len(old) == len(new) == 6 and len(old.items() - new.items()) == 1
    kept = before.samples != store.registry.numbers("sample", [str(gone)])[0]
    assert kept.sum() == 59 and np.array_equal(after.samples, before.samples[kept])
    assert np.array_equal(after.values, before.values[kept])
    assert set(old.values()) & store.journal.objects.digests() < set(new.values())

    after.within(after.samples[:5]).save(store, store.models()[0], ROWS)
    assert len(digests()[0].samples) == 5 and list(digests()[1]) == [ROWS]
