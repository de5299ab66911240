"""What the tests' children run and write. A module, so that spawned ones can import it."""

import multiprocessing
import threading
import time
import traceback

import numpy as np
import torch

FORK = multiprocessing.get_context("fork")
PATIENCE = 60


def step(x, end=False):
    """Step `x` of a walk whose reward is 1, so a row shows how many steps it joins."""
    return {
        "obs": np.full(2, x, np.float32),
        "reward": 1.0,
        "next_obs": np.full(2, x + 1, np.float32),
        "terminated": end,
        "truncated": False,
    }


def stacked(rows):
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def walk(writer, start, stop):
    for x in range(start, stop):
        writer.add(step(x))
    writer.flush()


def joined_steps(buffer):
    """How many steps each drawable row joins, by its first."""
    batch = buffer.sample(5000)
    return dict(zip(batch.obs[:, 0].tolist(), batch.reward.tolist(), strict=True))


def until(condition):
    end = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.005)


class Gate:
    """A priority that holds up the owner's thread while the gate is shut."""

    def __init__(self):
        self.open = threading.Event()
        self.open.set()

    def __call__(self, rows, table):
        assert self.open.wait(60)
        return torch.ones(rows.count)


class Child:
    """Runs a function in a forked process. `result` raises if the function did."""

    def __init__(self, function, *arguments):
        self._answers, answer = FORK.Pipe(duplex=False)

        def run():
            try:
                answer.send((True, function(*arguments)))
            except BaseException:
                answer.send((False, traceback.format_exc()))

        self.process = FORK.Process(target=run)
        self.process.start()

    def result(self):
        try:
            assert self._answers.poll(PATIENCE), "the child hangs"
            returned, value = self._answers.recv()
            self.process.join(PATIENCE)
            assert returned, value
            assert self.process.exitcode == 0
            return value
        finally:
            self.kill()

    def kill(self):
        self.process.kill()
        self.process.join()
