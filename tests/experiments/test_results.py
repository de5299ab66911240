import io
import json

import numpy as np
import pytest
from scipy import stats

from rlblocks.experiments import Results, bootstrap, plot_results, plot_tasks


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


def test_stratified_intervals_agree_with_scipy():
    values = np.random.default_rng(0).normal([0, 100, 1000], [1, 2, 3], size=(15, 3))
    values[3, 1] = np.nan
    tasks = [task[~np.isnan(task)] for task in values.T]

    def statistic(*samples, axis=-1):  # scipy resamples each of several samples by itself
        return np.concatenate(samples, axis).mean(axis)

    expected = stats.bootstrap(tasks, statistic, method="percentile", rng=1).confidence_interval
    estimate = bootstrap(values)
    assert estimate.value == pytest.approx(np.nanmean(values))
    assert estimate[1:] == pytest.approx(tuple(expected), abs=0.05)


def test_scores_by_task_and_normalized():
    results = on_paper()
    assert np.isnan(results.metric("normalized", "a")).all()  # The first task has no reference.
    results.scratch.append(record([[0.25]], [[0], [0.1], [0.25]], task=0, seed=0))
    assert results.by_task("normalized", "a")[0].tolist() == [0.5 / 0.25, 1 / 0.8]
    assert results.metric("normalized", "a")[0] == (2 + 1.25) / 2
    assert results.metric("final", "a", task="first").tolist() == [0.5, 0.1]
    assert results.metric("forgetting", "a", "first") == pytest.approx([0.4, 0.8])
    assert results.difference("b", "a", task="first").value == pytest.approx(0.2)
    results.settings["normalize"] = True
    cells = [cell.strip() for cell in results.table().splitlines()[2].split("|")]
    assert cells[1:-1] == ["a", "2", "1.625", "1.625", "2.000", "1.250"]
    results.scratch[-1]["success"] = [[0.0]]  # No ratio to 0, or to a negative return, means much.
    assert np.isnan(results.metric("normalized", "a")[0])
    with pytest.raises(ValueError, match="did you mean 'first'"):
        results.metric("final", "a", "frist")


def test_each_task_has_a_panel_with_every_method():
    results = on_paper()
    results.runs[2]["curve"]["success"] = [[0, 0]] * 5
    first, second = plot_tasks(results).axes
    assert (first.get_title(), second.get_title()) == ("first", "second")
    assert [line.get_ydata()[-1] for line in second.lines[:2]] == [1, 0.5]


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
    path.write_text(json.dumps({"format_version": 4}))
    with pytest.raises(ValueError, match="has format version 4"):
        Results.load(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data["runs"][0]["success"][0].__setitem__(0, 70), "not 0 to 1"),
        (lambda data: data["runs"][0]["success"][0].__setitem__(0, np.nan), "not 0 to 1"),
        (lambda data: data["runs"][0]["success"][0].__setitem__(0, "1"), "2 lists of 2 numbers"),
        (lambda data: data["scratch"][0]["curve"]["success"][0].__setitem__(0, -1), "not 0 to 1"),
        (lambda data: data["runs"].append(data["runs"][1]), "'a' with seed 1 is there twice"),
        (lambda data: data["scratch"].append(data["scratch"][0]), "twice"),
        (lambda data: data["runs"][3].pop("curve"), "lacks 'curve'"),
        (lambda data: data["runs"][3]["curve"]["memory"].pop(), "memory must be 5 lists"),
        (lambda data: data["runs"][3]["curve"]["steps"].__setitem__(2, 11), "a stage's end"),
        (lambda data: data["runs"][3]["success"].pop(), "2 lists"),
        (lambda data: data["settings"]["stages"][0].update(task=5), "no such task"),
        (lambda data: data["settings"].update(deep="NEST"), "recursion"),
    ],
)
def test_impossible_results_are_refused_at_load(tmp_path, damage, message):
    path = tmp_path / "results.json"
    on_paper().save(path)
    damage(data := json.loads(path.read_text()))
    path.write_text(json.dumps(data).replace('"NEST"', "[" * 50_000 + "]" * 50_000))
    with pytest.raises(ValueError, match=f"results.json is damaged.*{message}"):
        Results.load(path)


def test_zero_shot_is_the_gain_before_any_training_on_a_task():
    results = on_paper()
    assert results.metric("zero_shot", "a").tolist() == [0.2, 0.2]
    results.settings["stages"][1]["task"] = 0  # Now the second task is only evaluated.
    results.scratch.clear()
    names = ["final", "zero_shot", "held_out"]
    assert [results.records(names)[0][name] for name in names] == [0.5, 1.0, 1.0]


def test_users_text_stays_text():
    results = on_paper()
    results.settings["tasks"] = [{"name": "_cost_$_a_$"}] * 2
    for run in results.runs[:2]:
        run["buffer"] = "|td| > 1\n*$x_$"
    lines = results.table("|td| > 1\n*$x_$").splitlines()
    assert lines[2].startswith(r"| \|td\| > 1 \*\$x\_\$ |")
    assert len({line.replace("\\|", "").count("|") for line in lines}) == 1
    figure = plot_results(results)
    figure.savefig(io.BytesIO())
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert labels == ["_cost_$_a_$ #1", "_cost_$_a_$ #2"]


def test_the_figure_shows_success_shares_and_task_changes():
    top, bottom, *others = plot_results(on_paper()).axes
    assert len(others) == 2
    assert top.lines[1].get_ydata().tolist() == [0, 0, 0.2, 0.8, 1.0]
    assert top.lines[2].get_xdata() == bottom.lines[0].get_xdata() == [10, 10]
    outline = bottom.collections[0].get_paths()[0].vertices
    assert outline[outline[:, 0] == 20, 1].max() == pytest.approx(20 / 30)
