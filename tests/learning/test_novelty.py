import itertools

import numpy as np
import pytest
import torch

from rlblocks.learning import novelty


def test_novelty_is_the_nearest_distance_over_the_usual_one():
    random = np.random.default_rng(0)
    new, old = random.random((7, 2, 3)) < 0.7, random.random((5, 2, 3)) < 0.3
    nearest = np.mean([min((a != b).sum() for b in old) for a in new])
    usual = np.mean([(a != b).sum() for a, b in itertools.combinations(new, 2)])
    assert novelty(new, old).item() == pytest.approx(nearest / usual)
    assert novelty(torch.tensor(new) * 255, old * 255).item() == pytest.approx(nearest / usual)


def test_a_nearly_blank_screen_does_not_make_sparse_ones_known():
    screens = torch.eye(9)
    assert novelty(screens[:8], torch.zeros(1, 9)) == 1
    assert novelty(screens[:8], screens[8:]) == 2


def test_constant_observations_are_either_known_or_wholly_new():
    assert novelty([1.0, 1.0], [3.0, 1.0]) == 0 and novelty([1.0, 1.0], [3.0]) == torch.inf


@pytest.mark.parametrize("shapes", [[(4, 2), (4, 3)], [(1, 2), (4, 2)], [(4,), (0,)], [(), ()]])
def test_other_shapes_are_refused(shapes):
    with pytest.raises(ValueError, match="of one shape"):
        novelty(*map(torch.zeros, shapes))
