"""A real SuperLink and real SuperNodes, on loopback."""

import os
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from contextlib import suppress
from pathlib import Path

HOST = "127.0.0.1"
ROOT = Path(__file__).parents[3]
PATIENCE = 500


def free_ports(count):
    sockets = [socket.create_server((HOST, 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


class Deployment:
    """By default Flower imports torch anew for each message, so the apps are forked instead."""

    def __init__(self, folder):
        self.folder, self.processes = folder, {}
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("FLWR_")}
        self.environment = inherited | {
            "FLWR_HOME": str(folder),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
            "PYTHONPATH": str(ROOT),
            "PYTHONUNBUFFERED": "1",
            "no_proxy": HOST,
        }

    def start(self, nodes):
        link, *others = ports = free_ports(1 + nodes)
        # Flower's own first config would name its hosted service and its simulation.
        (self.folder / "config.toml").write_text(
            f'[superlink.own]\naddress = "{HOST}:{link}"\ninsecure = true\n'
        )
        common = ["--insecure", "--host", HOST, "--isolation", "process", "--port"]
        offline = "--disable-runtime-dependency-installation"
        self._spawn("link", "flower-superlink", offline, *common, link)
        self._wait_for("link", "Uvicorn running")
        for number, port in enumerate(others):
            own = ["--superlink", f"{HOST}:{link}", "--node-config", f"partition-id={number}"]
            self._spawn(number, "flower-supernode", *own, *common, port)
        for number in range(nodes):
            self._wait_for(number, "SuperNode ID")
        executor = Path(__file__).with_name("forking_executor.py")
        self._spawn("apps", sys.executable, executor, *(f"{HOST}:{port}" for port in ports))

    def run(self, app, config):
        """What ``flwr run`` printed."""
        self._spawn("run", "flwr", "run", app, "own", "--stream", "--run-config", config)
        with suppress(subprocess.TimeoutExpired):
            self.processes["run"].wait(PATIENCE)
        assert self.processes["run"].returncode == 0, self.logs()
        return self._log("run").read_text()

    def logs(self):
        return "".join(f"\n--- {n}\n{self._log(n).read_text()[-3000:]}" for n in self.processes)

    def stop(self):
        for process in reversed(self.processes.values()):
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def _log(self, name):
        return self.folder / f"{name}.log"

    def _spawn(self, name, *command):
        with self._log(name).open("w") as log:
            self.processes[name] = subprocess.Popen(
                list(map(str, command)),
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env=self.environment,
                start_new_session=True,
            )

    def _wait_for(self, name, text):
        deadline = time.monotonic() + PATIENCE
        while text not in self._log(name).read_text():
            assert self.processes[name].poll() is None, self.logs()
            assert time.monotonic() < deadline, self.logs()
            time.sleep(0.1)
