import json

import numpy as np
import pytest
from scipy import stats

from rlblocks.experiments import Results, bootstrap, plot_results


def record(success, curve, **label):
    steps = list(range(0, 5 * len(curve), 5))
    memory = [[step, 10][: len(curve[0])] for step in steps]
    curve = {"steps": steps, "success": curve, "returns": curve, "memory": memory}
    return {**label, "success": success, "curve": curve}


def on_paper(order=(0, 1)):
    settings = {
        "tasks": [{"name": "first"}, {"name": "second"}],
        "stages": [{"task": task, "steps": 10} for task in order],
    }
    curve = [[0, 0], [0.5, 0], [0.9, 0.2], [0.6, 0.8], [0.5, 1.0]]
    runs = [
        record([[0.9, 0.2], [last, 1.0]], curve, buffer=name, seed=seed)
        for name, seed, last in [("a", 0, 0.5), ("a", 1, 0.1), ("b", 1, 0.3), ("b", 2, 0.0)]
    ]
    return Results(settings, runs, [record([[0.8]], [[0], [0.4], [0.8]], task=1, seed=0)])


def test_metrics_match_values_worked_out_on_paper():
    first, second, *_ = on_paper().records()
    # The areas under the second task's curves are 0.7, and 0.4 from scratch.
    assert first == pytest.approx(
        {"buffer": "a", "seed": 0, "final": 0.75, "forgetting": 0.2, "forward_transfer": 0.5}
    )
    assert np.isnan(second["forward_transfer"])  # that seed has no reference


def test_forgetting_counts_from_a_tasks_last_stage():
    results = on_paper(order=(0, 1, 0))
    results.runs[0]["success"] = [[0.9, 0.0], [0.1, 1.0], [0.7, 0.4]]
    results = results.select(["a"], [0])
    assert results.metric("forgetting", "a")[0] == pytest.approx((0 + 0.6) / 2)


def test_differences_pair_seeds_by_number():
    assert on_paper().difference("b", "a").value == pytest.approx(0.1)
    assert on_paper().table("a").splitlines()[-1].split("|")[-2].strip() == "0.100"


@pytest.mark.parametrize("average", ["mean", "iqm"])
def test_intervals_agree_with_scipy(average):
    values, cut = np.random.default_rng(0).exponential(size=21), 0.25 * (average == "iqm")

    def statistic(sample, axis=-1):
        return stats.trim_mean(sample, cut, axis=axis)

    expected = stats.bootstrap([values], statistic, method="percentile", rng=1).confidence_interval
    estimate = bootstrap(values, average)
    assert estimate.value == pytest.approx(statistic(values))
    assert estimate[1:] == pytest.approx(tuple(expected), rel=0.03)


def test_one_seed_claims_no_interval():
    assert str(bootstrap([0.5])) == "0.500"
    assert str(bootstrap([np.nan])) == "-"


def test_damaged_and_newer_files_are_refused(tmp_path):
    path = tmp_path / "results.json"
    on_paper().save(path)
    assert Results.load(tmp_path) == on_paper()
    text = path.read_text()
    for bad in (text[:100], "[]", "{}", text.replace('"seed"', '"sede"')):
        path.write_text(bad)
        with pytest.raises(ValueError, match="damaged or not a results file"):
            Results.load(path)
    path.write_text(json.dumps({"format_version": 2}))
    with pytest.raises(ValueError, match="format version 2"):
        Results.load(path)


def test_the_figure_shows_success_shares_and_task_changes():
    top, bottom, *others = plot_results(on_paper()).axes
    assert len(others) == 2
    assert top.lines[1].get_ydata().tolist() == [0, 0, 0.2, 0.8, 1.0]
    assert top.lines[2].get_xdata() == bottom.lines[0].get_xdata() == [10, 10]
    outline = bottom.collections[0].get_paths()[0].vertices
    assert outline[outline[:, 0] == 20, 1].max() == pytest.approx(20 / 30)
