"""The process: its random generators, its ranks, and temporary changes to its objects."""
