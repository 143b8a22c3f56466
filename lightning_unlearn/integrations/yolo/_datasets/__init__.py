"""Datasets and their versions. Nothing here needs torch or Ultralytics."""
