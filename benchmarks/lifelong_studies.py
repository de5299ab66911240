"""The runs that docs/lifelong.md reports."""

from pathlib import Path
from typing import Any

import attrs

from rlblocks.experiments import Results, load_experiment, run

OURS = "lifelong"


@attrs.frozen
class Study:
    """`methods`, by name, on a curriculum with changed `settings`."""

    curriculum: str
    methods: dict[str, dict[str, Any]]
    seeds: range
    settings: dict[str, Any] = attrs.field(factory=dict)

    def train(self, out: Path, workers: int | None) -> Results:
        methods = [{"name": name, **method} for name, method in self.methods.items()]
        settings = {"methods": methods, "seeds": self.seeds, "forward_transfer": False}
        experiment = load_experiment(self.curriculum, **settings, **self.settings)
        return run(experiment, out, workers=workers)


def _method(use: str, **agent: Any) -> dict[str, Any]:
    return {"use": use, "agent": agent} if agent else {"use": use}


def _plain(*names: str) -> dict[str, dict[str, Any]]:
    return {name: _method(name) for name in names}


# Each method's option, the values that are tried, and the best of them
_RATES = (0.001, 0.003, 0.01)
KNOBS = {
    OURS: ("policy_cloning", (1, 5, 25), 1),
    "clear": ("anchor", (0.01, 0.1, 1), 0.1),
    "ewc": ("ewc_strength", (0.01, 1, 100), 0.01),
    "agem": ("learning_rate", _RATES, 0.003),
    "dual_memory": ("learning_rate", _RATES, 0.003),
    "fifo": ("learning_rate", _RATES, 0.001),
    "reservoir": ("learning_rate", _RATES, 0.003),
    "reset_replay": ("learning_rate", _RATES, 0.001),
    "reset": ("learning_rate", _RATES, 0.003),
}
_TRIED = {
    f"{name} {value}": _method(name, **{option: value})
    for name, (option, values, _) in KNOBS.items()
    for value in values
}
# Ours runs as it is built in, where it has its best value.
_TUNED = {name: _TRIED[f"{name} {best}"] for name, (*_, best) in KNOBS.items()} | _plain(OURS)

_ABLATIONS = {
    "no specialist": _method(OURS, specialist=False),
    "no anchors": _method(OURS, specialist=False, frozen_anchor=0, policy_cloning=0),
    "no policy cloning": _method(OURS, policy_cloning=0),
    "no average": _method(OURS, average_rate=0),
    "no short-term memory": _method(OURS) | {"short_term": 1, "short_term_share": 0},
    "half the batch": _method(OURS) | {"batch_size": 64},
    "clear, averaged": _method("clear", average_rate=0.01),
}

_GAMES = ["Asterix", "Seaquest"]
_STAGE = {"steps": 50_000, "evaluation_steps": 300, "options": {"difficulty_ramping": False}}
_TUNING = {
    "tasks": [{"env": f"MinAtar/{game}-v0", "name": game, **_STAGE} for game in _GAMES],
    "orders": [_GAMES, _GAMES[::-1]],
    "normalize": False,
    "evaluation_episodes": 200,
}
_FULL_LENGTH = {"scale": 10, "normalize": False, "evaluation_episodes": 100}

# The method was developed on seeds under 10 and from 100, so only the tuning uses those.
STUDIES = {
    "tuning": Study("minatar", _TRIED, range(100, 103), _TUNING),
    "minatar": Study("minatar", _TUNED, range(10, 20)),
    "ablations": Study("minatar", _plain(OURS) | _ABLATIONS, range(10, 15)),
    "full-length": Study("minatar", _plain(OURS), range(10, 11), _FULL_LENGTH),
    "minigrid-hard": Study("minigrid-hard", _plain(OURS, "unlimited"), range(10, 30)),
    "control": Study("control", _plain(OURS, "unlimited", "fifo", "reservoir"), range(10, 13)),
}
