"""The built-in curricula, as the settings that a TOML file would hold."""

from typing import Any

from rlblocks.experiments.pendulums import WiredPendulum


def _minigrid(*stages: tuple[str, int]) -> list[dict[str, Any]]:
    return [
        {"env": f"MiniGrid-{name}-v0", "name": name, "steps": steps, "max_steps": 50}
        for name, steps in stages
    ]


def _pendulum(name: str, steps: int, **options: Any) -> dict[str, Any]:
    return {
        "env": WiredPendulum,
        "name": name,
        "steps": steps,
        "max_steps": 100,
        "options": options,
    }


_GAMES = {"B": "Breakout", "S": "SpaceInvaders", "F": "Freeway"}
# The sequences of the benchmark FAME (github.com/datake/FAME)
_SEQUENCES = "BSBSSFB SBBSSBB BSBFFBF FBSBBBS FFSSBBF FSFFBSB FSBFSFB BSFBSFB BSSSFBB FBFSFBF"


def _minatar(game: str) -> dict[str, Any]:
    return {
        "env": f"MinAtar/{game}-v0",
        "name": game,
        "steps": 50_000,
        "evaluation_steps": 300,
        "options": {"difficulty_ramping": False},
    }


# For short stages: each update carries values further, and exploration ends sooner.
_QUICK_AGENT = {"target_every": 20, "epsilon_steps": 1000}

CURRICULA: dict[str, dict[str, Any]] = {
    "minigrid-small": {
        "tasks": _minigrid(
            ("LavaGapS5", 6000), ("Empty-Random-6x6", 6000), ("Dynamic-Obstacles-Random-5x5", 6000)
        ),
    },
    "minigrid-hard": {
        "tasks": _minigrid(
            ("LavaGapS5", 3000),
            ("LavaGapS6", 5000),
            ("LavaGapS7", 6000),
            ("Dynamic-Obstacles-Random-6x6", 6000),
        ),
        "update_every": 4,
        "agent": _QUICK_AGENT,
    },
    "minigrid-unbalanced": {
        "tasks": _minigrid(("LavaGapS5", 2000), ("Dynamic-Obstacles-Random-5x5", 25_000)),
        "capacity": 2700,
        "agent": _QUICK_AGENT,
    },
    "control": {
        "tasks": [
            _pendulum("Pendulum", 2000),
            _pendulum("reversed motor", 3000, reverse=True),
            _pendulum("reversed motor, g=7", 2000, reverse=True, g=7.0),
        ],
        "capacity": 700,
        "agent": {"use": "sac", "reward_scale": 0.1},
        "score": "return",
        "batch_size": 128,
        "update_every": 1,
        "evaluation_episodes": 50,
    },
    "minatar": {
        "tasks": [_minatar(game) for game in _GAMES.values()],
        "orders": [[_GAMES[letter] for letter in sequence] for sequence in _SEQUENCES.split()],
        "methods": ["fifo", "lifelong"],
        "capacity": 10_000,
        "agent": {
            "hidden": [64],
            "learning_rate": 3e-3,
            "gamma": 0.99,
            "n_step": 5,
            "target_every": 25,
            "epsilon_end": 0.03,
            "epsilon_steps": 10_000,
            "longest_repeat": 40,
        },
        "score": "return",
        "normalize": True,
        "envs": 32,
        "update_every": 32,
        "evaluation_episodes": 32,
        "curve_points": 1,
        "curve_episodes": 8,
    },
}
