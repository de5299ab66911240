import io

import pytest
import torch

from rlblocks import presets
from rlblocks.plots import plot_contents


def filled(task):
    buffer = presets.prioritized(len(task), seed=0)
    obs = torch.zeros(len(task), 3, dtype=torch.bfloat16)
    ids = buffer.extend({"obs": obs, "info": {"task": task}})
    buffer.update_items(ids[:5], {"surprise": [7.0] * 5})
    return buffer


def panels(buffer, by=None):
    figure = plot_contents(buffer, by)
    figure.savefig(io.BytesIO(), dpi=20)
    return {axes.get_title(): axes for axes in figure.axes}


def bars(axes):
    labels = [label.get_text() for label in axes.get_yticklabels()]
    return dict(zip(labels, axes.containers[0].datavalues.tolist(), strict=True))


def test_shows_shares_ages_priorities_and_bytes():
    share, ages, surprise, sizes = panels(
        filled(torch.tensor([4] * 5 + [9] * 15)), "info.task"
    ).values()
    assert bars(share) == {"4": 0.25, "9": 0.75}
    older, newer = (part.datavalues.tolist() for part in ages.containers)
    assert (older, newer) == ([0] * 15 + [1] * 5, [1] * 15 + [0] * 5)
    assert [part.datavalues[[0, -1]].tolist() for part in surprise.containers] == [[0, 5], [15, 0]]
    assert (bars(sizes)["obs"], bars(sizes)["info.task"]) == (20 * 3 * 2, 20 * 8)


def test_many_values_are_grouped_without_losing_rows():
    shares = bars(panels(filled(torch.arange(50)), "info.task")["share by info.task"])
    assert (len(shares), shares["41 others"]) == (10, 41 / 50)
    values = torch.cat([torch.linspace(0, 1, 20), torch.full([5], torch.nan)])
    shares = bars(panels(filled(values), "info.task")["share by info.task"])
    assert list(shares.values()) == [0.16] * 5 + [0.2]


def test_a_single_row_needs_no_grouping():
    buffer = presets.reward(4)
    buffer.add({"reward": 2.0})
    assert panels(buffer)["priority abs_reward"].containers[0].datavalues.sum() == 1


def test_bad_requests_name_their_cause():
    with pytest.raises(ValueError, match="empty"):
        plot_contents(presets.fifo(4))
    with pytest.raises(ValueError, match=r"choose from .*info\.task"):
        plot_contents(filled(torch.arange(9)), "task")
    with pytest.raises(ValueError, match="one value a row"):
        plot_contents(filled(torch.arange(9)), "obs")
