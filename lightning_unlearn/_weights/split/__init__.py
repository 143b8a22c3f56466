"""Weights that FSDP or tensor parallelism has split among the ranks.

No rank ever holds more than its own parts and a few whole tensors. Making a tensor whole is a
collective call, so every rank must hash or store the same state at the same point.
"""
