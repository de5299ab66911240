"""Random steps from several streams, and what each row must look like, from the raw history."""

import random

import numpy as np

from tests.behaviour.kit import columns


class History:
    """A step has its number `k`, and frames that no other episode has."""

    def __init__(self, seed, streams):
        self.rng = random.Random(seed)
        self.streams = streams
        self.end_chance = self.rng.choice([0.05, 0.2, 0.5])
        self.steps, self.places = [], []  # by k: the step, and its episode and position there
        self.open = {}
        self.frames = 0

    def _frame(self):
        self.frames += 1
        return np.array([self.frames, -self.frames], np.float32)

    def step(self, stream):
        rng, episode = self.rng, self.open.setdefault(stream, [])
        step = {
            "k": len(self.steps),
            "obs": episode[-1]["next_obs"] if episode else self._frame(),
            "next_obs": self._frame(),
            "reward": float(rng.randint(-4, 4)),
            "terminated": rng.random() < self.end_chance / 2,
            "truncated": rng.random() < self.end_chance / 2,
            "task": stream % 2,
        }
        self.steps.append(step)
        self.places.append((episode, len(episode)))
        episode.append(step)
        if step["terminated"] or step["truncated"]:
            del self.open[stream]
        return step

    def feed(self, *buffers, calls=1):
        """Steps in lock step, out of step or from one stream; now and then a cut."""
        rng = self.rng
        for _ in range(calls):
            size = rng.choice([1, 3, 8, 30])
            streams = rng.choice(
                [
                    list(range(self.streams)),
                    rng.choices(range(self.streams), k=size),
                    [rng.randrange(self.streams)] * size,
                ]
            )
            masked = rng.random() < 0.25
            mask = [not masked or rng.random() < 0.7 for _ in streams]
            junk = self.steps[0] | {"terminated": True} if self.steps else None
            mask = mask if junk else [True] * len(streams)
            rows = [self.step(s) if real else junk for s, real in zip(streams, mask, strict=True)]
            whole, *singly = buffers
            given = streams[0] if len(set(streams)) == 1 else streams
            ids = whole.extend(columns(rows), given, mask=mask if masked else None)
            contents = whole.contents()
            held = dict(zip(contents.ids.tolist(), whole.held(), strict=True))
            for row, real, id in zip(rows, mask, ids.tolist(), strict=True):
                assert (
                    held[id] == row["k"] if id != -1 else not real or row["k"] not in held.values()
                )
            for buffer in singly:
                for row, stream, real in zip(rows, streams, mask, strict=True):
                    if real:
                        buffer.add(row, stream)
            if rng.random() < 0.3:
                self.cut(buffers, rng.choice([None, 0, rng.choices(range(self.streams), k=2)]))

    def cut(self, buffers, streams=None):
        for buffer in buffers:
            buffer.end_episode(streams)
        for stream in list(self.open) if streams is None else set(np.ravel(streams)):
            if stream in self.open:
                self.open.pop(stream)[-1]["truncated"] = True

    def finished(self, episode):
        return episode[-1]["terminated"] or episode[-1]["truncated"]

    def transition(self, k, n, gamma, stack):
        """The row that starts at step `k`, or `None` while its horizon is open."""
        episode, position = self.places[k]
        covered = episode[position : position + n]
        if len(covered) < n and not self.finished(episode):
            return None
        frames = [step["obs"] for step in episode] + [episode[-1]["next_obs"]]

        def observation(at):
            if stack is None:
                return frames[at]
            return np.stack([frames[max(i, 0)] for i in range(at - stack + 1, at + 1)])

        last = covered[-1]
        return {
            "obs": observation(position),
            "next_obs": observation(position + len(covered)),
            "reward": sum(gamma**i * step["reward"] for i, step in enumerate(covered)),
            "discount": 0.0 if last["terminated"] else gamma ** len(covered),
            "terminated": last["terminated"],
            "truncated": last["truncated"],
        }

    def slice(self, k, length, pad):
        """The numbers of the steps of the slice that starts at `k`, or `None`."""
        episode, position = self.places[k]
        steps = [step["k"] for step in episode[position : position + length]]
        short_and_whole = pad and position == 0 and self.finished(episode)
        return steps if len(steps) == length or short_and_whole else None
