import pickle
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_unlearn import Store, verify
from lightning_unlearn.requests.receipts import read_receipt
from lightning_unlearn.store.signatures import seal
from tests.audit import operators
from tests.audit.operators import falsified, sql
from tests.audit.projects import FIELDS, statuses
from tests.models import folder_content


class TestHostileFiles:
    def test_a_pickle_in_place_of_weights_does_not_run(self, project):
        class Trap:
            def __reduce__(self):
                return Path.touch, (Path("ran").resolve(),)

        store = Store(project.folder)
        trap = store.journal.objects.put(pickle.dumps(Trap()))
        with falsified(project.receipt) as entries:
            operators.replace_everywhere(entries, store.models()[0].files["start"], trap)
        assert statuses(project.replay(), "weights", "inputs") == ["failed", "failed"]
        assert not Path("ran").exists()

    def test_a_path_in_the_journal_is_not_followed(self, sharded):
        store = Store(sharded.folder)
        digest = store.models()[0].files["start"]
        shutil.copy(store.journal.objects.path(digest), "outside.safetensors")
        with falsified(sharded.receipt) as entries:
            operators.replace_everywhere(entries, digest, "../../outside")
        verification = sharded.replay()
        assert statuses(verification, "files", "weights", "inputs") == ["failed"] * 3
        assert "leads outside" in verification["files"].detail

    @pytest.mark.parametrize("pattern", ["objects/*", "objects", "ledger.sqlite"])
    def test_a_link_is_not_followed(self, sharded, pattern):
        inside = next(sharded.folder.glob(pattern))
        inside.symlink_to(inside.rename("outside").resolve())
        assert "outside" in verify(sharded.receipt).problems[0].detail

    def test_an_interrupted_write_is_not_played_back(self, plain):
        """SQLite's rollback file can name another file, which playing it back would delete."""
        with closing(sqlite3.connect(plain.folder / "ledger.sqlite")) as ledger:
            ledger.execute("PRAGMA cache_size = 1")
            ledger.execute("INSERT INTO blobs VALUES ('spills to disk', zeroblob(200000))")
            copy = shutil.copytree(plain.folder, Path("copy"))
        before = folder_content(copy)
        [problem] = verify(plain.receipt, store=copy).problems
        assert (problem.status, "interrupted write" in problem.detail) == ("inconclusive", True)
        assert folder_content(copy) == before
        Store(copy)
        assert verify(plain.receipt, store=copy).ok

    def test_a_program_in_the_ledger_does_not_run(self, sharded):
        endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT * FROM n"
        sql(sharded.folder, "DROP TABLE journal", f"CREATE VIEW journal(sequence) AS {endless}")
        assert "holds the view 'journal'" in verify(sharded.receipt)["journal"].detail

    @settings(max_examples=40)
    @given(
        st.sampled_from(FIELDS[2:-1]), st.sampled_from([None, -1, 1.5, "", [], [{}], {}, [None]])
    )
    def test_signed_nonsense_fails_and_does_not_raise(self, originals, name, value):
        receipt = read_receipt(originals[True].receipt)
        del receipt["signature"], receipt["checksums"]
        Path("odd.json").write_bytes(seal(receipt | {name: value}, Ed25519PrivateKey.generate()))
        assert not verify("odd.json", store=originals[True].folder).ok
