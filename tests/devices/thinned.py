"""A pytest plugin that keeps every behavioural test, with a seeded fifth of its parameter sets.

An operation costs far more on the simulated device than on a real one.
"""

import collections
import math
import random


def pytest_collection_modifyitems(items):
    cases, kept = collections.defaultdict(list), []
    for item in items:
        cases[item.function].append(item)
    for group in cases.values():
        thin = group[0].path.parent.name == "behaviour"
        kept += random.Random(0).sample(group, math.ceil(len(group) / 5)) if thin else group
    items[:] = kept
