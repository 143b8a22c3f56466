"""Pure tensor maths."""

from lightning_unlearn.functional.orthograd import orthograd_direction

__all__ = ["orthograd_direction"]
