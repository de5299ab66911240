"""Flashbax: jitted, with the state donated so that it is updated in place.

Its batches stay JAX arrays, which spares it a conversion that the others pay. Stacks and returns
are cut from its sequences within the same jitted call, and its slices run across episodes.
"""

import os
from functools import partial
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["PJRT_NPROC"] = "1"  # one thread, like the others

import flashbax
import jax
import jax.numpy as jnp

from benchmarks import environment
from benchmarks.agents import GAMMA, Agent
from benchmarks.workloads import ALPHA, BETA, Learn, Rows, Step, Workload

jax.config.update("jax_cpu_enable_async_dispatch", False)
if environment.is_active():  # saves later runs most of a minute of compiling
    jax.config.update("jax_compilation_cache_dir", str(environment.HOME / "jax-cache"))


def agent(workload: Agent) -> Step:
    """Its sequences run across episodes, so the stacks and returns are cut from them here."""
    stack, n = workload.stack, workload.n_step
    make, options = flashbax.make_trajectory_buffer, {}
    if workload.prioritized:
        make, options = flashbax.make_prioritised_trajectory_buffer, {"priority_exponent": ALPHA}
    span = max(stack + n, workload.length)
    buffer = make(
        workload.streams,
        workload.sampled,
        span,
        1,
        span,
        max_length_time_axis=workload.steps_held,
        **options,
    )

    def stored(rows: Rows) -> Rows:
        return {k: rows[k].swapaxes(0, 1) for k in ("obs", "action", "reward", "terminated")}

    history, add = stored(workload.history()), jax.jit(buffer.add, donate_argnums=0)
    state, key = buffer.init({k: v[0, 0] for k, v in history.items()}), jax.random.PRNGKey(0)
    for half in slice(workload.steps_held // 2), slice(workload.steps_held // 2, None):
        state = add(state, {name: values[:, half] for name, values in history.items()})
    feed = workload.feed(lambda rows: stored({k: v[None] for k, v in rows.items()}), squeeze=False)
    set_priorities = workload.prioritized and jax.jit(buffer.set_priorities, donate_argnums=0)

    @partial(jax.jit, donate_argnums=0)
    def add_and_sample(state: Any, key: Any, rows: Any) -> Any:
        key, draw = jax.random.split(key)
        state = buffer.add(state, rows)
        sample = buffer.sample(state, draw)
        batch = (
            sample.experience if workload.length > 1 else _transitions(sample.experience, stack, n)
        )
        if workload.prioritized:
            weights = sample.probabilities**-BETA
            batch |= {"weights": weights / weights.max(), "indices": sample.indices}
        return state, key, batch

    def step() -> Any:
        nonlocal state, key
        for _ in range(workload.calls - 1):
            state = add(state, next(feed))
        state, key, batch = add_and_sample(state, key, next(feed))
        if workload.prioritized:
            state = set_priorities(state, batch["indices"], workload.priorities.numpy())
        state.current_index.block_until_ready()
        return batch

    return step


def _transitions(steps: Rows, stack: int, n: int) -> Rows:
    """From sequences [batch, stack + n, ...], whose step `stack - 1` is the row's own."""
    ended, places = steps["terminated"], jnp.arange(stack + n)
    starts = jax.lax.cummax(jnp.roll(ended, 1, 1) * places, 1)  # of each step's episode
    own, rows = stack - 1, jnp.arange(len(ended))[:, None]

    def obs(place: int) -> Any:
        if stack == 1:
            return steps["obs"][:, place]
        frames = jnp.maximum(places[place - own : place + 1], starts[:, place, None])
        return steps["obs"][rows, frames]

    real = starts[:, own : own + n] <= own
    return {
        "obs": obs(own),
        "action": steps["action"][:, own],
        "reward": (steps["reward"][:, own : own + n] * real * GAMMA ** places[:n]).sum(1),
        "next_obs": obs(own + n),
        "terminated": starts[:, own + n] > own,
    }


def uniform(workload: Workload) -> Step:
    buffer = flashbax.make_item_buffer(workload.capacity, 1, workload.sampled, add_batches=True)
    state, key, feed = _full(buffer, workload), jax.random.PRNGKey(0), workload.feed(squeeze=False)

    @partial(jax.jit, donate_argnums=0)
    def add_and_sample(state: Any, key: Any, rows: Any) -> Any:
        key, draw = jax.random.split(key)
        state = buffer.add(state, rows)
        return state, key, buffer.sample(state, draw).experience

    def step() -> Any:
        nonlocal state, key
        state, key, batch = add_and_sample(state, key, next(feed))
        key.block_until_ready()
        return batch

    return step


def prioritized(workload: Workload, learn: Learn) -> Step:
    buffer = flashbax.make_prioritised_item_buffer(
        workload.capacity, 1, workload.sampled, add_batches=True, priority_exponent=ALPHA
    )
    state, key, feed = _full(buffer, workload), jax.random.PRNGKey(0), workload.feed(squeeze=False)
    # Jitted apart: within one function with the draw, the step is several times slower.
    set_priorities = jax.jit(buffer.set_priorities, donate_argnums=0)

    @partial(jax.jit, donate_argnums=0)
    def add_and_sample(state: Any, key: Any, rows: Any) -> Any:
        key, draw = jax.random.split(key)
        state = buffer.add(state, rows)
        sample = buffer.sample(state, draw)
        weights = sample.probabilities**-BETA
        return state, key, sample.experience, sample.indices, weights / weights.max()

    def step() -> Any:
        nonlocal state, key
        state, key, batch, indices, weights = add_and_sample(state, key, next(feed))
        state = set_priorities(state, indices, learn(batch, weights).numpy())
        state.current_index.block_until_ready()
        return batch

    return step


def _full(buffer: Any, workload: Workload) -> Any:
    filling = workload.filling()
    state = buffer.init({name: value[0] for name, value in filling[0].items()})
    add = jax.jit(buffer.add, donate_argnums=0)
    for rows in filling:
        state = add(state, rows)
    return state
