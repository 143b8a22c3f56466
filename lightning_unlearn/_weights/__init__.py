"""Weights: hashing, saving, loading, and recognising them again."""
