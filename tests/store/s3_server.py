"""Moto's S3 on loopback, behind a layer that counts the traffic and injects faults.

Run as a script it is the server, and prints its port. ``S3`` starts one and drives it.
"""

import json
import logging
import os
import re
import socket
import subprocess
import sys
import threading
from http.client import HTTPConnection

KEY_ID, SECRET = "AKIAMADEUPMADEUP0000", "made-up-secret-that-no-message-may-show"


class S3:
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([sys.executable, __file__], **pipes)
        self.port = int(self._process.stdout.readline())
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def stop(self):
        self._process.kill()
        self._process.communicate()

    def new_bucket(self, name, *, versioned=False):
        self._ask("bucket", name=name, versioned=versioned)

    def contents(self, bucket):
        """Every version's bytes, by key."""
        found = self._ask("contents", name=bucket)
        return {key: list(map(bytes.fromhex, versions)) for key, versions in found.items()}

    def put(self, bucket, key, data):
        """None deletes it."""
        self._ask("put", name=bucket, files={key: None if data is None else data.hex()})

    def restore(self, bucket, contents):
        files = dict.fromkeys(self.contents(bucket)) | {k: v[-1].hex() for k, v in contents.items()}
        self._ask("put", name=bucket, files=files)

    def fail(self, calls, how, times=10**9):
        """Answer the calls whose ``METHOD /path?query`` matches with a fault.

        ``how`` is a status and an error code, or ``"cut"`` (in the middle of the upload),
        ``"lost"`` (the call takes effect, and its answer does not arrive) or ``"unconditional"``.
        """
        self._ask("fail", calls=calls, how=how, times=times)

    def mend(self):
        self._ask("mend")

    def traffic(self):
        """Each call since the last time: its method and path, and the bytes sent and received."""
        return self._ask("traffic")

    def _ask(self, action, **fields):
        connection = HTTPConnection("127.0.0.1", self.port)
        connection.request("POST", f"/_control/{action}", json.dumps(fields))
        with connection.getresponse() as answer:
            return json.load(answer)


class _Front:
    def __init__(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.moto_server.werkzeug_app import create_backend_app
        from moto.s3.models import s3_backends

        self._moto, self._backend = create_backend_app("s3"), s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._faults, self._calls = [], []
        # S3 checks a condition and writes in one step, and moto in two.
        self._lock = threading.Lock()

    def __call__(self, environ, start):
        from werkzeug import Response

        with self._lock:
            if environ["PATH_INFO"].startswith("/_control/"):
                fields = json.loads(environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"])))
                action = getattr(self, environ["PATH_INFO"].removeprefix("/_control/"))
                answer = Response(json.dumps(action(**fields)))
            else:
                answer = self._answer(environ)
        return answer(environ, start)

    def _answer(self, environ):
        from werkzeug import Response

        call = f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}?{environ['QUERY_STRING']}"
        size, how = int(environ.get("CONTENT_LENGTH") or 0), self._fault(call)
        if how == "unconditional":
            environ.pop("HTTP_IF_MATCH", None), environ.pop("HTTP_IF_NONE_MATCH", None)
        if how == "cut":
            environ["wsgi.input"].read(size // 2)
            answer = Response()
        elif isinstance(how, list):
            environ["wsgi.input"].read(size)
            # S3 does quote the key's id, and some services the whole signature.
            quoted = (
                f"<Message>{KEY_ID} {SECRET}</Message><AWSAccessKeyId>{KEY_ID}</AWSAccessKeyId>"
            )
            answer = Response(f"<Error><Code>{how[1]}</Code>{quoted}</Error>", how[0])
        else:
            answer = Response.from_app(self._moto, environ, buffered=True)
        if how in ("cut", "lost"):
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        headers = sum(len(k) + len(v) for k, v in environ.items() if k.startswith("HTTP_"))
        received = len(answer.get_data()) + len(str(answer.headers))
        self._calls.append([call, len(call) + headers + size, received])
        return answer

    def _fault(self, call):
        for fault in self._faults:
            if fault["times"] and re.search(fault["calls"], call):
                fault["times"] -= 1
                return fault["how"]
        return None

    def bucket(self, name, versioned):
        self._backend.create_bucket(name, "us-east-1")
        if versioned:
            self._backend.put_bucket_versioning(name, "Enabled")

    def contents(self, name):
        keys = self._backend.get_bucket(name).keys
        found = {
            key: [v.value.hex() for v in keys.getlist(key) if hasattr(v, "value")] for key in keys
        }
        return {key: versions for key, versions in found.items() if versions}

    def put(self, name, files):
        for key, data in files.items():
            if data is None:
                self._backend.delete_object(name, key)
            else:
                self._backend.put_object(name, key, bytes.fromhex(data))

    def fail(self, **fault):
        self._faults.append(fault)

    def mend(self):
        self._faults.clear()

    def traffic(self):
        calls, self._calls = self._calls, []
        return calls


if __name__ == "__main__":
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").disabled = True
    server = make_server("127.0.0.1", 0, _Front(), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    # It ends with whoever started it.
    sys.stdin.read()
    os._exit(0)
