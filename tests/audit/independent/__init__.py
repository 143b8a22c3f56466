"""A verifier written from docs/receipt-format.md, with the standard library alone.

It shares no code with lightning-unlearn, its JSON canonicaliser or its cryptography.
Usage: python -m independent RECEIPT [STORE [ed25519:HEX]]
"""

from .checks import failures
from .signature import h, jcs

__all__ = ["failures", "h", "jcs"]
