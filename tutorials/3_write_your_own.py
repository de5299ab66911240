"""Write your own blocks, then your own buffer: a paper's idea is about ten lines.

A block is a plain function, or any callable. There is nothing to inherit and nothing to register,
and the built-in blocks use nothing that yours cannot. `cookbook/` has more rules.
"""

import argparse

import torch

from rlblocks import FIFO, Batch, Buffer, PrioritizedSampler, Table, UniformSampler
from rlblocks.testing import (
    CheckError,
    check_assigner,
    check_eviction,
    check_reader,
    check_sampler,
    example_rows,
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="only check that everything runs")
draws = 10_000 if parser.parse_args().quick else 200_000


# 1. An assigner says what rows are worth. `rows` maps the names of fields, and of the columns
# before this one, to tensors `[rows.count, ...]`.
#
# Curious Replay (Kauvar et al., 2023): a bonus that decays with each replay, plus the model's loss.
def curiosity(rows, table):
    return 1e4 * 0.7 ** rows["replays"] + (rows["loss"].abs() + 0.01) ** 0.7


buffer = Buffer(
    100,
    priorities={"curiosity": curiosity},
    sampler=PrioritizedSampler("curiosity", alpha=1, beta=0),
    seed=0,
)
buffer.extend({"obs": torch.zeros(100, 4), "replays": torch.zeros(100), "loss": torch.ones(100)})
for _ in range(50):
    batch = buffer.sample(8)
    loss = torch.ones(8)  # from your model
    buffer.update_items(batch.ids, {"replays": batch.replays + 1, "loss": loss})
    buffer.refresh("curiosity", batch.ids)  # has the assigner score these rows again
replays = buffer.contents().replays
print(f"Curious Replay: every row was replayed {replays.min():.0f} to {replays.max():.0f} times")


# 2. A sampler returns slots, and importance weights or None. `table` shows the fields and columns
# by slot, and has the buffer's random numbers. It also has the indexes that the built-in blocks use
# (`weighted`, `ranked`, `newest`, `groups`), so a draw costs as little at a million rows as here.
#
# Prioritized replay (Schaul et al., 2016), whole.
def by_surprise(batch_size, table):
    mass = table.weighted("surprise", alpha=0.6, eps=1e-6)  # built once, then kept current
    slots = mass.draw(batch_size)
    weights = mass.probabilities(slots) ** -0.4
    return slots, weights / weights.max()


def highest_so_far(rows, table):
    return table.highest("surprise", rows.count)


buffer = Buffer(100, priorities={"surprise": highest_so_far}, sampler=by_surprise, seed=0)
ids = buffer.extend({"number": torch.arange(3)})
buffer.update_items(ids, {"surprise": [1.0, 1.0, 32.0]})  # masses 1, 1 and 32 ** 0.6 = 8
shares = (buffer.sample(draws).number.bincount() / draws).tolist()
print("Prioritized: errors of 1, 1 and 32 get", ", ".join(f"{s:.1%}" for s in shares))


# 3. An eviction policy returns the slot that each newcomer takes, or -1 to reject it. While there
# is room, the buffer puts an accepted row there instead.
#
# A reservoir that forgets: one row in ten gets in and replaces a random one, so memories fade
# exponentially, with a mean age of ten capacities.
def fading(rows, table):
    slots = (rows.random() * table.capacity * 10).long()
    accepted = (slots < table.capacity) | (rows.arrivals < table.capacity)
    return torch.where(accepted, slots % table.capacity, -1)


buffer = Buffer(1000, eviction=fading, seed=0)
buffer.extend({"number": torch.arange(100_000)})
print(f"Fading: the mean age is {buffer.ages().float().mean() / buffer.capacity:.1f} capacities")


# 4. A reader says what a replayed row looks like. It names how many steps it needs on either side,
# and gets them as `window[name]`, `[count, before + 1 + after, ...]`, always from one episode.
# Where the episode has no such step, `window.real` is false.
class PreviousAction:
    before, after = 1, 0

    def __call__(self, window):
        return {"previous_action": torch.where(window.real[:, 0], window["action"][:, 0], -1)}


def episodes_of_ten(count):
    time = torch.arange(count) % 10
    return {"action": time, "terminated": time == 9, "truncated": torch.zeros(count, dtype=bool)}


buffer = Buffer(100, readers=[PreviousAction()], seed=0)
batch = buffer.get(buffer.extend(episodes_of_ten(20))[8:12])
print(f"Actions {batch.action.tolist()} came after {batch.previous_action.tolist()}")

# 5. `join` says when readers run. On "read" each step is stored once, and can be drawn while the
# steps that it needs are held. On "write" it becomes a row that has all it needs, which takes more
# memory but suits a rule that parts neighbours, as `fading` does. Both give right rows.
for join in ("read", "write"):
    buffer = Buffer(1000, eviction=fading, readers=[PreviousAction()], join=join, seed=0)
    buffer.extend(episodes_of_ten(100_000))
    print(f"Joined on {join}: {buffer.table.drawable_count} of {len(buffer)} rows can be drawn")

# 6. Check them: shapes, seeds, checkpoints, any split of the rows, and that a GPU would not stall.
check_assigner(curiosity, rows={"replays": torch.arange(64) % 5, "loss": torch.linspace(0, 9, 64)})
check_sampler(by_surprise)
check_eviction(fading)
check_reader(PreviousAction())
print("All four pass. Here is one that does not:")
try:
    check_eviction(lambda rows, table: torch.randint(table.capacity, (rows.count,)))
except CheckError as error:
    print(error)


# 7. When blocks are not enough, build on `Table`: rows, ids and columns, with the eviction policy
# and the sampler chosen on each call. The losses and the experiment runner ask for no class.
#
# Half of every batch comes from demonstrations, which never leave. (`Mix` is the
# ready-made way to replay several buffers in set shares.)
class WithDemonstrations:
    def __init__(self, capacity, demonstrations, seed=0):
        self.own = Table(capacity, seed=seed)
        self.shown = Table(len(demonstrations["obs"]), seed=seed + 1)
        self.shown.write(demonstrations, FIFO())

    def extend(self, rows):
        return self.own.write(rows, FIFO())

    def sample(self, batch_size):
        shown = self.shown.sample(batch_size // 2, UniformSampler())
        own = self.own.sample(batch_size - len(shown), UniformSampler())
        fields = {name: torch.cat([shown[name], own[name]]) for name in own.fields}
        ids = torch.cat([torch.full_like(shown.ids, -1), own.ids])  # updates skip an id of -1
        return Batch(fields, ids, torch.cat([shown.weights, own.weights]))

    def update_items(self, ids, values):
        self.own.update(ids, values)


buffer = WithDemonstrations(1000, example_rows(10) | {"expert": torch.ones(10)})
buffer.extend(example_rows(5000) | {"expert": torch.zeros(5000)})
print(f"Own buffer: 10 demonstrations make up {buffer.sample(256).expert.mean():.0%} of a batch")
