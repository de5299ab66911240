"""The lifelong results in the manual are those of the saved runs."""

import numpy as np
import pytest

from benchmarks import lifelong
from benchmarks.lifelong_studies import KNOBS, STUDIES


@pytest.mark.parametrize("name", STUDIES)
def test_the_tables_follow_from_the_saved_runs(name):
    results, study = lifelong.saved(name), STUDIES[name]
    ran = {method: results.seeds(method) for method in results.buffers}
    assert ran == {method: [*study.seeds] for method in study.methods}
    page = (lifelong.DOCS / "lifelong.md").read_text(encoding="utf-8")
    for title, text in lifelong.tables(name, results).items():
        assert f"<!-- {title} -->\n{text}\n<!-- /{title} -->" in page


def test_each_method_ran_with_the_value_that_was_best_on_the_other_games():
    ran = lifelong.saved("minatar").settings["buffers"]
    for name, scores in lifelong.tuning_scores(lifelong.saved("tuning")).items():
        option, values, _ = KNOBS[name]
        assert ran[name]["agent"]["options"][option] == values[np.argmax(scores)]
