"""A seeded run of public calls, and what can be seen of a buffer, as plain lists."""

import math
import random
from collections import Counter

import numpy as np
from torch.utils._pytree import tree_leaves_with_path

STREAMS = 3
SAVED_AT, END = 30, 42  # calls before a file is stored, and in all
DRAWS = 3000


class Streams:
    """Three environments, whose observations are all different numbers."""

    def __init__(self):
        self.rng, self.made = random.Random(7), 0
        self.obs = [self.new_obs() for _ in range(STREAMS)]

    def below(self, bound):
        return int(self.rng.random() * bound)  # `random` alone is the same in every Python

    def new_obs(self):
        self.made += 1
        return pow(11, self.made, 1009)

    def reset(self, streams):
        for stream in streams:
            self.obs[stream] = self.new_obs()

    def step(self, stream, real=True):
        if not real:
            ends = {"terminated": True, "truncated": False}
            return {"obs": -1, "action": -1, "reward": 99.0, "next_obs": -1, "task": 9} | ends
        end = self.below(12)
        row = {"obs": self.obs[stream], "action": self.below(4), "reward": self.below(17) - 8.0}
        self.reset([stream])
        row |= {"next_obs": self.obs[stream], "task": self.below(2 + self.made // 40) // 2 * 3}
        self.reset([stream] * (end < 2))
        return row | {"terminated": end == 0, "truncated": end == 1}

    def rows(self, streams, mask=None):
        steps = list(map(self.step, streams, mask or [True] * len(streams)))
        return {name: np.array([step[name] for step in steps]) for name in steps[0]}


def calls(env, count):
    """Each call as a method's name and its arguments. The same list every time."""
    for number in range(count):
        kind = number % 10
        if kind in (0, 2, 6, 9):
            yield "extend", {"rows": env.rows([0, 1, 2]), "streams": [0, 1, 2]}
        elif kind == 1:
            stream = env.below(STREAMS)
            yield "add", {"row": env.step(stream), "stream": stream}
        elif kind == 3:  # once, more than the capacity
            stream, count = env.below(STREAMS), 30 if number == 13 else 6
            yield "extend", {"rows": env.rows([stream] * count), "streams": stream}
        elif kind in (4, 8):
            streams = [env.below(STREAMS) for _ in range(7)]
            mask = [env.below(4) > 0 for _ in streams]
            yield "extend", {"rows": env.rows(streams, mask), "streams": streams, "mask": mask}
        elif kind == 5:
            yield "update", {"values": [1 + env.below(12) / 4 for _ in range(8)]}
        else:
            streams = [[1], [0, 2], [0], [0, 1, 2]][number // 10]
            env.reset(streams)
            yield "end_episode", {"streams": streams, "discard": number // 10 == 1}


def steps_on():
    """Five more steps of each stream after the save. None ends, so no episode is too short."""
    env = Streams()
    list(calls(env, SAVED_AT))
    for _ in range(5):
        obs = np.array(env.obs)
        env.reset(range(STREAMS))
        rows = {"obs": obs, "action": obs % 4, "reward": obs % 7 + 9.0, "task": obs % 2 * 3}
        rows |= dict.fromkeys(["terminated", "truncated"], np.zeros(STREAMS, bool))
        yield rows | {"next_obs": np.array(env.obs)}


CALLS = list(calls(Streams(), END))
TWIN = {"obs": 2000, "action": 1, "reward": 1.0, "next_obs": 2001, "task": 0}
TWIN |= {"terminated": True, "truncated": False}


def shaped(rows, case):
    """The rows with the kind of observation that the case needs."""

    def shape(obs):
        if "hindsight" in case:
            return {"achieved_goal": obs, "desired_goal": obs * 0}
        if "compressed" in case:
            return np.stack([obs // 256, obs % 256, *[obs * 0] * 14], -1).astype(np.uint8)
        return obs

    return rows | {name: shape(rows[name]) for name in ("obs", "next_obs")}


def update(buffer, values, known):
    """Writes to held rows, one of them twice, and to ids that may have left or be -1."""
    held = buffer.contents().ids.tolist()
    ids = [*(held * 13)[:13:3], *held[:1], *(known + [-1] * 2)[:2]]
    values = values[: len(ids)]
    written = {"reward": values, "action": [7] * len(ids)}
    buffer.update_items(ids, written | dict.fromkeys(buffer.columns, values))


def play(buffer, start, stop, draws=DRAWS, case=""):
    """Makes these calls. Returns what each gave, and after every sixth all that can be seen."""
    trace, known = [], []
    for number in range(start, stop):
        name, arguments = CALLS[number]
        entry = {"call": f"{number} {name}"}
        arguments = {k: shaped(v, case) if "row" in k else v for k, v in arguments.items()}
        if name == "update":
            if "lifelong" not in case and "as_rows" not in case:  # these values would not suit
                update(buffer, arguments["values"], known)
        elif (ids := getattr(buffer, name)(**arguments)) is not None:
            entry["ids"] = ids.tolist()
            known += entry["ids"]
        entry["len"] = len(buffer)
        trace.append(entry | (seen(buffer, draws) if draws and number % 6 == 5 else {}))
    return trace


def listed(values):
    values = np.asarray(values)
    if values.dtype.kind != "f":
        return (values * 1).tolist()
    short = [float(f"{value:.6g}") for value in values.flat]
    short = [int(value) if value.is_integer() else value for value in short]
    return np.array(short, object).reshape(values.shape).tolist()


def columns(batch):
    leaves = tree_leaves_with_path({"ids": batch.ids, "weights": batch.weights} | batch.fields)
    fields = {".".join(part.key for part in path): values for path, values in leaves}
    return {name: np.asarray(fields[name]) for name in sorted(fields)}


def as_lists(batch):
    return {name: listed(values) for name, values in columns(batch).items()}


def drawable(sample, draws, ids=True):
    """Each different row that `sample` gives, in sorted order, and how often it came."""
    fields = columns(sample(draws))
    if not ids:
        del fields["ids"]
    exact = [values.reshape(draws, -1) for name, values in fields.items() if name != "weights"]
    matrix = np.concatenate(exact, 1, dtype=np.float64) + 0.0  # which turns -0.0 into 0.0
    keys = list(map(bytes, matrix))
    counts, places = Counter(keys), dict(zip(keys, range(draws), strict=True))
    order = sorted(places.values(), key=lambda place: matrix[place].tolist())
    return {
        "dtypes": {name: str(values.dtype) for name, values in fields.items()},
        "rows": {name: listed(values[order]) for name, values in fields.items()},
        "shares": [round(counts[keys[place]] / draws, 4) for place in order],
    }


def seen(buffer, draws=DRAWS, ids=True):
    contents, count = as_lists(buffer.contents()), 0
    if not ids:
        del contents["ids"]
    while buffer.can_sample(count + 1):
        count += 1
    return {
        "contents": contents,
        "ages": buffer.ages().tolist(),
        "can_sample": count,
        "drawable": drawable(buffer.sample, draws, ids) if count else None,
    }


def before_saving(buffer, case):
    play(buffer, 0, SAVED_AT, 0, case)
    if "removed" in case:
        buffer.remove(buffer.contents().ids[2::5])
    if "lifelong" in case:
        for _ in range(2):
            buffer.add(TWIN, STREAMS)


def after_loading(buffer, release, case, draws=DRAWS):
    """What can be seen at once, and after further calls."""
    yield seen(buffer, draws)
    if release == "4ca79cc":
        yield from play(buffer, SAVED_AT, END, draws)
    else:
        ids = [buffer.extend(shaped(rows, case), [0, 1, 2]).tolist() for rows in steps_on()]
        yield seen(buffer, draws) | {"ids": ids}


def assert_as_released(got, released, where=""):
    """Integers exactly, floats to four digits, and shares to five standard deviations."""
    if where.endswith("/shares"):
        for share, chance in zip(got, released, strict=True):
            bound = 5 * math.sqrt(chance * (1 - chance) / DRAWS) + 0.002
            assert abs(share - chance) < bound, f"{where}: {got}, but released {released}"
    elif isinstance(released, dict) and isinstance(got, dict):
        assert got.keys() == released.keys(), f"{where}: {list(got)}, but released {list(released)}"
        for name, part in released.items():
            assert_as_released(got[name], part, f"{where}{released.get('call', '')}/{name}")
    elif isinstance(released, list) and released and isinstance(released[0], dict):
        for one, other in zip(got, released, strict=True):
            assert_as_released(one, other, f"{where}/")
    else:
        assert _close(got, released), f"{where}:\n     got {got}\nreleased {released}"


def _close(got, released):
    if isinstance(got, list) and isinstance(released, list):
        return len(got) == len(released) and all(map(_close, got, released))
    if isinstance(got, float) or isinstance(released, float):
        return math.isclose(got, released, rel_tol=2e-4)
    return got == released
