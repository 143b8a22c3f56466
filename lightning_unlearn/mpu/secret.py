"""A round's secret, and the random values that follow from it.

They come from AES in counter mode. torch's generators take seeds that are short enough to try one
by one, and may give other values after an upgrade, which would spoil an open round.
"""

import hmac
import math
import secrets
from dataclasses import dataclass, field

import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

SECRET_BYTES = 32


@dataclass(frozen=True)
class Secret:
    """Each method gives the same values every time. ``part`` gives independent ones."""

    key: bytes = field(repr=False)

    @classmethod
    def new(cls) -> "Secret":
        return cls(secrets.token_bytes(SECRET_BYTES))

    def part(self, *labels: str | int) -> "Secret":
        return Secret(hmac.digest(self.key, "\n".join(map(str, labels)).encode(), "sha256"))

    def uniform(self, *shape: int) -> Tensor:
        """Symmetric about 0, and strictly between -1 and 1."""
        integers = self._integers(math.prod(shape), torch.int32).bitwise_right_shift_(8)
        return integers.float().add_(0.5).div_(2**23).view(shape)

    def normal(self, *shape: int) -> Tensor:
        return self.uniform(*shape).erfinv_().mul_(math.sqrt(2))

    def permutation(self, size: int) -> Tensor:
        return self._integers(size, torch.int64).argsort(stable=True)

    def _integers(self, count: int, dtype: torch.dtype) -> Tensor:
        stream = Cipher(algorithms.AES(self.key), modes.CTR(bytes(16))).encryptor()
        size = count * dtype.itemsize
        # update_into asks for one block of spare room.
        buffer = bytearray(size + 16)
        stream.update_into(bytes(size), buffer)
        return torch.frombuffer(buffer, dtype=dtype)[:count]
