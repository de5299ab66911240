import sys

import pytest

from rlblocks.experiments import load_experiment
from rlblocks.experiments.cli import main

TEXT = """\
# Café
seeds = [3, 4]
capacity = 5e2
methods = ["fifo", { use = "dual_memory", name = "dual", short_term = 1e2 }]

[agent]
learning_rate = 5e-4

[[tasks]]
env = "MiniGrid-LavaGapS5-v0"
steps = 1e4
"""


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_reads_a_file_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "a.toml").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    experiment = load_experiment("a.toml")
    assert (experiment.seeds, experiment.capacity, experiment.total_steps) == ((3, 4), 500, 10_000)
    assert repr(experiment.methods[1].buffer.options) == "{'short_term': 100}"
    assert experiment.agent.options == {"learning_rate": 0.0005}


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("text", [TEXT, TEXT[7:] + 'name = "Café"'], ids=["comment", "name"])
def test_another_encoding_is_not_guessed(tmp_path, encoding, text):
    (tmp_path / "a.toml").write_bytes(text.encode(encoding))
    with pytest.raises(ValueError, match=r"a\.toml: .*save the file as UTF-8"):
        load_experiment("a.toml")


def test_a_file_can_extend_a_curriculum_and_name_a_module_beside_it(tmp_path):
    (tmp_path / "study").mkdir()
    (tmp_path / "study/beside_the_file.py").write_text("def make(capacity): ...")
    text = 'curriculum = "minigrid-small"\nrepeats = 2\nmethods = ["beside_the_file:make"]'
    (tmp_path / "study/a.toml").write_text(text)
    experiment = load_experiment("study/a.toml", seeds=[7])
    assert experiment.stages() == [(0, 6000), (1, 6000), (2, 6000)] * 2
    assert (experiment.methods[0].buffer.factory.__name__, experiment.seeds) == ("make", (7,))


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("capacity", "capcity", "did you mean 'capacity'"),
        ("steps", "stesp", "did you mean 'steps'"),
        ("LavaGapS5", "LavaGap5", "did you mean 'MiniGrid-LavaGapS"),
        ('"fifo"', '"resevoir"', "did you mean 'reservoir'"),
        ('"fifo"', '"rlblocks.presets:fivo"', "did you mean 'fifo'"),
        ('"fifo"', '"nowhere:make"', "unknown module 'nowhere'"),
        ('"fifo"', '"fifo", "fifo"', "two methods are called 'fifo'"),
        ('"fifo"', '{ use = "coverage", field = "ob" }', "'ob'"),
        ('"fifo"', '{ use = "slices", length = 2 }', "not from slices"),
        ("short_term", "shortterm", "did you mean 'short_term'"),
        ("learning_rate", "learnin_rate", "did you mean 'learning_rate'"),
        ("5e-4", '"5e-4"', "learning_rate must be a number"),
        ("1e4", "2.5", "steps must be a positive integer"),
        ("1e4", '"50"', "integer, got '50'"),
        ("# Café", "```toml", "remove the Markdown fence"),
        ("= 5e2", "=\u00a05e2", "no-break"),
        ("1e4", "0", "steps must be a positive integer"),
        ("1e4", "10.000", "write 10000 or 10"),
        ("1e4", "10,000", "write numbers as 10000"),
        ("1e4", "1e4\nrepeats = 2", "move it above the first [section]"),
        ("5e-4", "5e-4\nrepeats = 2", "move it above the first [section]"),
        ("[3, 4]", "5", "seeds must be a list"),
        ("[3, 4]", "[]", "seeds must not be empty"),
        ('"fifo"', "\u201cfifo\u201d", "straight quotes"),
        ("# Café", "repeats = 1e8", "a.toml: repeats must be at most 100,000"),
        ("[3, 4]", "[1e30]", "a.toml: each seed must be at most 18,446"),
        ("1e4", "1e4\nsolved_at = nan", "a.toml: solved_at must be finite"),
        ("1e4", "9" * 400, "steps must be at most"),
        pytest.param("[3, 4]", "[" * 5000 + "]" * 5000, "a.toml: lists and tables may", id="deep"),
        ("learning_rate", "a." * 40 + "b", "at most 32 deep"),
        ("1e4", "1e4\ndrift = { size = 3 }", "must be [first, last]"),
        ("1e4", "1e4\ntrain = false", "at least one must be trained"),
        ("# Café", 'score = "returns"', "did you mean 'return'"),
        ("# Café", 'boundaries = "hiden"', "did you mean 'hidden'"),
        ("# Café", 'device = "gpu"', "the device 'gpu' cannot be used"),
        ('"fifo"', '{ name = "x", agent = "sac" }', "bounded Box"),
        ('"fifo"', '{ agent = {}, bufer = "fifo" }', "did you mean 'buffer'"),
        ("methods", "buffers", "unknown key 'buffers'"),
        ("# Café", 'orders = [["Lava"]]', "unknown trained task in orders: 'Lava'"),
        ("# Café", 'orders = ["Lava"]', "a list of lists"),
        ("# Café", "scale = 0", "scale must be"),
        ("# Café", "learning_starts = 1e5", "would never train"),
        ("# Café", "envs = 1e6", "envs must be at most 4,096"),
        ("learning_rate = 5e-4", 'network = "nowhere:make"', "unknown module 'nowhere'"),
        ("steps = 1e4", "", "'steps' is missing"),
        ("1e4", '1e4\n[[tasks]]\nenv = "CartPole-v1"\nsteps = 5', "one agent plays every task"),
    ],
)
def test_a_mistake_is_named_before_any_training(tmp_path, capsys, right, wrong, message):
    (tmp_path / "a.toml").write_text(TEXT.replace(right, wrong), encoding="utf-8")
    assert main(["a.toml"]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "results").exists()


def test_a_misspelt_curriculum_gets_the_nearest_match(capsys):
    assert main(["minigrid-smal"]) == 2
    assert "did you mean 'minigrid-small'" in capsys.readouterr().err


@pytest.mark.parametrize("naming", ["", 'use = "double_dqn"', 'name = "double_dqn"'])
def test_a_files_agent_options_merge_with_its_curriculums(tmp_path, naming):
    (tmp_path / "a.toml").write_text(
        f'curriculum = "minigrid-hard"\n[agent]\ngamma = 0.5\n{naming}'
    )
    expected = {"target_every": 20, "epsilon_steps": 1000, "gamma": 0.5}
    assert load_experiment("a.toml").agent.options == expected
    assert load_experiment("a.toml", agent={"gamma": 0.1}).agent.options == expected | {
        "gamma": 0.1
    }
    assert load_experiment("a.toml", agent="sac").agent.options == {}


def test_the_curriculum_may_follow_the_capacities(capsys):
    assert main(["--capacity", "200", "2e3", "minigrid-smal"]) == 2
    assert "did you mean 'minigrid-small'" in capsys.readouterr().err
