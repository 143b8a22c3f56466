"""Copies of tainted weights that lie at URLs or with a logger: finding and deleting them."""
