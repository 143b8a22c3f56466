"""Pages and sheets: plain data in, one self-contained file out. Nothing here imports torch."""

from lightning_unlearn.report.overview import write_overview
from lightning_unlearn.report.page import write_report
from lightning_unlearn.report.sheet import write_sheet

__all__ = ["write_overview", "write_report", "write_sheet"]
