"""SISA under ``transformers.Trainer``: an adapter a shard on one frozen base, merged into one."""
