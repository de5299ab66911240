"""Flashbax: item buffers, jitted with the state donated so that it is updated in place.

Its batches stay JAX arrays, which spares it a conversion that the others pay.
"""

import os
from functools import partial
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["PJRT_NPROC"] = "1"  # one thread, like the others

import flashbax
import jax

from benchmarks import environment
from benchmarks.workloads import ALPHA, BETA, Learn, Step, Workload

jax.config.update("jax_cpu_enable_async_dispatch", False)
if environment.is_active():  # saves later runs most of a minute of compiling
    jax.config.update("jax_compilation_cache_dir", str(environment.HOME / "jax-cache"))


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
