"""Kills a request at each of its steps in turn. Every kind of request is held to this."""

import os
import shutil
import signal
import sys
from itertools import count
from multiprocessing import get_context
from pathlib import Path

from lightning_unlearn import Store, verify
from lightning_unlearn.store.ledger import Ledger
from lightning_unlearn.store.remote.bucket import Bucket


def started(action, *arguments):
    process = get_context("fork").Process(target=action, args=arguments)
    process.start()
    return process


def exit_code(process):
    process.join(120)
    code = process.exitcode
    # One that hangs would keep pytest from ending.
    process.kill()
    return code


def killed_at(step, action):
    """Before each commit, and before each file is renamed into place or deleted.

    In a bucket, that is after each write and deletion too, other than of a lock.
    """
    steps, query = count(), Ledger._query

    def reach():
        if next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    def counting(ledger, statement, *parameters):
        if statement == "COMMIT" and Path(f"{ledger.path}-journal").exists():
            reach()
        return query(ledger, statement, *parameters)

    def and_then_reach(method):
        def call(bucket, target, *arguments, **keywords):
            answer = method(bucket, target, *arguments, **keywords)
            if target and not str(target).startswith("locks/"):
                reach()
            return answer

        return call

    Ledger._query = counting
    for name in ("write", "write_if", "destroy"):
        setattr(Bucket, name, and_then_reach(getattr(Bucket, name)))
    sys.addaudithook(lambda event, _: event in ("os.rename", "os.remove") and reach())
    action()


def assert_survives_kills(call, outcome, *, store="store", stride=1, remote=None):
    """Hold ``call`` to guarantee 4, in the working folder, which must be ready for it.

    The folder is restored in place before each attempt, so recorded paths stay true. ``call()``
    builds its objects anew and returns the result. ``outcome(result)`` gives whatever must be the
    same as after a call that was never killed. With the fixture ``remote``, the store is its
    own, and after every other kill the machine is lost too. Returns the number of kills.
    """
    store, stored = (remote.url, remote.s3.contents(remote.bucket)) if remote else (store, None)
    folder = Path.cwd()
    before = shutil.copytree(folder, folder.with_name(f"{folder.name}-before"), symlinks=True)

    def weights():
        return {model.weights for model in Store(store).models()}

    def statuses():
        return [request.status for request in Store(store).requests()]

    def restore():
        os.chdir(before)
        shutil.rmtree(folder)
        os.chdir(shutil.copytree(before, folder, symlinks=True))
        if remote:
            remote.s3.restore(remote.bucket, stored)

    old, earlier = weights(), statuses()
    expected = outcome(call())
    new, finished = weights(), statuses()
    assert new != old and finished[-1] == "done"

    for kills in count():
        restore()
        if (code := exit_code(started(killed_at, kills * stride, call))) == 0:
            break
        assert code == -signal.SIGKILL
        if remote and kills % 2:
            shutil.rmtree(Store(store).path)
        assert weights() <= old | new
        assert statuses() in (earlier, [*finished[:-1], "pending"], finished)
        was_finished = statuses() == finished
        result = call()
        assert result.status == ("nothing_to_do" if was_finished else "done")
        assert (weights(), statuses(), outcome(result)) == (new, finished, expected)
        assert remote or not list(Path(store).rglob("*.partial"))
        assert verify(result.receipt).ok
    return kills
