"""A file that a request lists, and that a purge may delete."""

import os
from dataclasses import dataclass
from pathlib import Path

from lightning_unlearn.store.files import file_digest


@dataclass(frozen=True)
class Leftover:
    """A file that still holds erased data or its influence.

    A purge deletes it only if its SHA-256 is still ``digest``. Without one it is only listed.
    The ``path`` of a remote file is its URL, as text.
    """

    path: Path | str
    digest: str | None
    artifact: int | None = None

    def delete(self) -> bool:
        """Delete the file if its bytes are the recorded ones.

        Returns:
            Whether it was deleted.
        """
        try:
            if self.digest is None or file_digest(Path(self.path)) != self.digest:
                return False
            os.unlink(self.path)
        except OSError:
            return False
        return True
