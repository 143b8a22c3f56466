"""Multiple Perturbed Copies Unlearning (arXiv 2602.23798).

A client unlearns without showing its data, on copies that are not the server's weights. The copies
obfuscate those weights and do not keep them secret: docs/mpu.md says what each side learns.
"""

from lightning_unlearn.mpu.client import MPUClient
from lightning_unlearn.mpu.server import MPUServer

__all__ = ["MPUClient", "MPUServer"]
