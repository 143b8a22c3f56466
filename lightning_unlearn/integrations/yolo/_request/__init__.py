"""Traces and requests, which join datasets and runs."""
