"""The MPU server's peak memory and time for a number of copies. It reads Linux's /proc."""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from lightning_unlearn.mpu import MPUServer
from lightning_unlearn.mpu.messages import COPY, UPDATE, Outbox, read_message


def measure(source: str, layers: int, copies: int, folder: Path) -> dict[str, dict[str, float]]:
    """Each turn runs in a new process, as a real server's would."""
    starter = multiprocessing.get_context("forkserver")
    starter.set_forkserver_preload(
        ["__main__", __name__, "transformers.models.llama.modeling_llama"]
    )
    with ProcessPoolExecutor(1, starter, max_tasks_per_child=1) as pool:
        publish = pool.submit(_turn, "publish", source, layers, copies, folder).result()
        _answer(folder)
        apply = pool.submit(_turn, "apply", source, layers, copies, folder).result()
    return {"publish": publish, "apply": apply}


def _turn(turn: str, source: str, layers: int, copies: int, folder: Path) -> dict[str, float]:
    model = AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, num_hidden_layers=layers
    )
    loaded, started = _megabytes("VmRSS"), time.process_time()
    getattr(MPUServer(model, folder / "store", copies=copies), turn)(folder / turn)
    return {"loaded": loaded, "peak": _megabytes("VmHWM"), "seconds": time.process_time() - started}


def _answer(folder: Path) -> None:
    """The server's work is the same for any update, so a share of each copy stands in for one."""
    parts = read_message(COPY, folder / "publish")
    with Outbox(UPDATE, folder / "apply", parts[0].round, len(parts)) as outbox:
        for part in parts:
            copy = part.folder / COPY.tensors
            outbox.add({name: 1e-3 * tensor for name, tensor in load_file(copy).items()})
            copy.unlink()
        outbox.send()


def _megabytes(field: str) -> float:
    [kibibytes] = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6
