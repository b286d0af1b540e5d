"""Warm Python processes, the way to run plain functions and commands."""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import pickle
import socket
import tempfile
from collections.abc import Hashable

from pilotage.agent.jobs import Job
from pilotage.agent.node import LocalNode
from pilotage.agent.pool import WarmPool
from pilotage.processes.channel import Channel
from pilotage.serialization.failures import Failure, Outcome
from pilotage.serialization.functions import FunctionSender

RUNNER_MODULE = "pilotage.agent.runner_main"


class Runners:
    """A runner keeps the environment that it was born with, and serves only tasks that want it."""

    def __init__(self, node: LocalNode) -> None:
        self._node = node
        self._pool = node.pool

    def start(self, job: Job) -> Runner:
        variables = self._node.variables(job.request, job.lease)
        key = variables, job.setup.initializer, job.setup.max_tasks_per_child
        runner = self._pool.take(key, job.lease)
        if not isinstance(runner, Runner):
            runner = Runner(self._node, self._pool, key, dict(variables))
        runner.run(job)
        return runner


class Runner:
    """The agent's end of one runner. ``runner_main`` describes the tokens and the journal."""

    def __init__(
        self, node: LocalNode, pool: WarmPool, key: Hashable, variables: dict[str, str | None]
    ) -> None:
        self._node = node
        self._pool = pool
        self._key = key
        self._functions = FunctionSender()
        self._job: Job | None = None
        self._tasks_run = 0
        self._aborted = False
        # Of the current batch: the tasks not taken back, and those already reported.
        self._allowed = self._reported = 0
        with contextlib.ExitStack() as files:
            self._tokens, self._token_source = os.pipe()
            files.callback(os.close, self._tokens)
            files.callback(os.close, self._token_source)
            os.set_blocking(self._tokens, False)
            self._journal = _open_journal()
            files.callback(os.close, self._journal)
            ours, theirs = socket.socketpair()
            self._channel = Channel(ours, self._hear)
            files.callback(self._channel.close)
            with theirs:
                fds = theirs.fileno(), self._tokens, self._journal
                self.process = node.family.start(
                    f"{RUNNER_MODULE}:main", self._exited, env=variables, fds=fds
                )
            self._files = files.pop_all()

    def run(self, job: Job) -> None:
        self._job = job
        count = len(job.numbers)
        if limit := job.setup.max_tasks_per_child:
            count = min(count, limit - self._tasks_run)
        self._allowed, self._reported = count, 0
        functions = job.functions[:count]
        if job.initializer and not self._tasks_run:
            functions.append(job.initializer)
        if count > 1:
            os.ftruncate(self._journal, 0)
        os.write(self._token_source, bytes(count))
        surroundings = self._node.context(job.request, job.lease), job.setup.folder, job.setup.path
        table = self._functions.pack(functions)
        self._channel.send((surroundings, table, job.numbers[:count], job.arguments[:count]))
        if self._tasks_run:
            job.ready()

    def harvest(self) -> list[Outcome]:
        if self._allowed - self._reported > 1:
            # One token is spared, so the first task stays even if it has not begun.
            self._allowed -= self._take_tokens(self._allowed - self._reported - 1)
        if self._allowed - self._reported <= 1:
            return []
        entries = io.BytesIO(os.pread(self._journal, os.fstat(self._journal).st_size, 0))
        outcomes = [pickle.load(entries) for _ in range(self._allowed - 1)]
        self._reported = self._allowed - 1
        return outcomes

    def abort(self) -> None:
        self._aborted = True
        self.process.kill()

    def retire(self) -> None:
        self._channel.close()

    def _take_tokens(self, most: int) -> int:
        try:
            return len(os.read(self._tokens, most))
        except BlockingIOError:
            return 0

    def _hear(self, message: str | Failure | list[Outcome]) -> None:
        job = self._job
        if job is None or self._aborted:
            return
        if isinstance(message, str):
            job.ready()
            return
        self._job = None
        if isinstance(message, Failure):
            self._pool.retire(self)
            job.finish([message])
            return
        if len(message) < self._allowed:
            self._take_tokens(self._allowed)
        self._tasks_run += len(message)
        if self._tasks_run == job.setup.max_tasks_per_child:
            self._pool.retire(self)
        else:
            self._pool.put(self, self._key, job.lease)
        job.finish(message[self._reported :])

    def _exited(self, code: int) -> None:
        self._channel.read_pending()
        self._pool.forget(self)
        job, self._job = self._job, None
        outcomes = self.harvest() if job else []
        # A runner that died in its sleep is not the next task's fault. One that never woke may be.
        untouched = job and self._tasks_run and not self._aborted and self._take_tokens(1)
        self._files.close()
        if job and untouched:
            job.finish([])
        elif job:
            job.crash(outcomes, code)


def _open_journal() -> int:
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create("pilotage-journal")
    else:
        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
    return fd
