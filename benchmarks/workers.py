"""Running a benchmark's independent jobs side by side, each on one thread."""

import argparse
import multiprocessing
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def add_workers_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workers", type=int, default=2, help="Processes, of one thread each.")


def run_jobs(workers: int, *phases: Iterable[Callable[[], Any]]) -> None:
    """Jobs start in their order, and a phase starts when the one before has ended."""
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for jobs in phases:
            for future in [pool.submit(job) for job in jobs]:
                future.result()
