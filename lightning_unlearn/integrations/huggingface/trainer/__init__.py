"""Lineage and requests for models that ``transformers.Trainer`` trains."""
