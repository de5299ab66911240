"""What a step of Atari frames takes in memory, plain and compressed."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import rlblocks
from benchmarks import atari, user_blocks
from benchmarks.agents import AGENTS, Agent
from benchmarks.contenders import ours
from benchmarks.run import OURS, Row, Run, speed_up
from benchmarks.timing import figure

_COMPRESS = {"compress": ["obs", "next_obs"]}


def frames(run: Run) -> Iterator[Row]:
    """Bytes a step with stacks of 4 frames of 7,056 bytes: `nbytes / len` of a full buffer."""
    workload, own = run.fitted(AGENTS["Atari DQN"]), user_blocks.own_sampler
    cells: dict[str, dict[str, Any]] = {
        "frames, fifo": {},
        "frames, reservoir": {"preset": rlblocks.presets.reservoir},
        "frames, own sampler": {"preset": own},
    }
    for cell in filter(run.wants, cells):
        yield {"Buffer": cell, "Bytes a step": figure(_bytes_a_step(workload, **cells[cell]))}


def games(run: Run) -> Iterator[Row]:
    """The same with `compress=["obs", "next_obs"]`, on the frames of real games and on noise."""
    real: list[dict[str, float]] = []
    for game in filter(run.wants, [*atari.GAMES, "noise"]):
        if workload := _playing(run, game, "Atari DQN"):
            sizes = {
                name: _bytes_a_step(workload, preset=getattr(rlblocks.presets, name), **_COMPRESS)
                for name in ("fifo", "reservoir")
            }
            real += [sizes] * (game != "noise")
            yield {"Game": game, **{name: figure(size) for name, size in sizes.items()}}
    if len(real) > 1:
        yield {
            "Game": "the median game",
            **{k: figure(median(s[k] for s in real)) for k in real[0]},
        }


def compressed(run: Run) -> Iterator[Row]:
    """The Rainbow step with compressed frames, beside everyone's with plain ones."""
    for game in "Seaquest", "noise":
        if run.wants(cell := f"compressed {game}") and (workload := _playing(run, game, "Rainbow")):
            builders = {"Compressed": partial(ours.agent, workload, **_COMPRESS)}
            times = run.race(builders | run.builders("agent", workload))
            peers = {title: time for title, time in times.items() if title != OURS}
            yield {"Step": cell, **times, **speed_up(peers, "Compressed")}


def _playing(run: Run, game: str, agent: str) -> Agent | None:
    """The agent's workload on this game's frames, or None if the games are not installed."""
    workload = run.fitted(AGENTS[agent])
    if game == "noise":
        return workload
    workload = replace(workload, episodes_a_period=min(4, workload.capacity // workload.episode))
    try:
        return replace(workload, frames=atari.frames(game, workload.period)[:, None])
    except ImportError as error:
        run.skipped["Atari games"] = str(error)
        return None


def _bytes_a_step(workload: Agent, **options: Any) -> float:
    buffer = ours.filled(ours.agents_buffer(workload, **options), workload)
    return buffer.nbytes / len(buffer)
