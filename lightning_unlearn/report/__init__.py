"""The HTML report: plain data in, one self-contained page out. Nothing here imports torch."""

from lightning_unlearn.report.page import write_report

__all__ = ["write_report"]
