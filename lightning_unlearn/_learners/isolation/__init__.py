"""Checking that a set-up, built without the erased rows, reproduces what a deletion reuses."""
