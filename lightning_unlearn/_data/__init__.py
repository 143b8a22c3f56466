"""Rows, their ids, and the loaders and streams that yield them."""
