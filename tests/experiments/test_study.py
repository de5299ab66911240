"""The lifelong results in the manual are those of the saved runs."""

from benchmarks import lifelong


def test_the_tables_follow_from_the_saved_runs():
    found, page = lifelong.saved(), (lifelong.DOCS / "lifelong.md").read_text(encoding="utf-8")
    for curriculum, methods in lifelong.STUDIES.items():
        ran = {name: found[curriculum].seeds(name) for name in found[curriculum].buffers}
        assert ran == {name: [*range(seeds)] for name, seeds in methods.items() if seeds}
    for name, text in lifelong.tables(found).items():
        assert f"<!-- {name} -->\n{text}\n<!-- /{name} -->" in page
