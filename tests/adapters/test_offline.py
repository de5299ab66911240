import h5py
import minari
import numpy as np
import pytest
import torch
from minari.data_collector import EpisodeBuffer

from rlblocks import presets
from rlblocks.adapters.offline import fill_from_dataset, fill_from_minari
from tests.adapters.walk import Walk, assert_true_to_walk, length, outcomes, pay, places, seen

LENGTHS = [length(0, 0), length(0, 1), 3, length(0, 3)]  # The third episode just stops.


def make_minari_dataset(kind):
    env, episodes = Walk(0, kind), []
    for count in LENGTHS:
        first = env.reset()[0]
        obs, rewards, terminations, truncations, _ = zip(
            *[env.step(0) for _ in range(count)], strict=True
        )
        obs = [first, *obs]
        if kind == "dict":
            obs = {key: [each[key] for each in obs] for key in first}
        elif kind == "tuple":
            obs = tuple(map(list, zip(*obs, strict=True)))
        episodes.append(
            EpisodeBuffer(
                observations=obs,
                actions=[step % 2 for step in range(count)],
                rewards=list(rewards),
                terminations=list(terminations),
                truncations=list(truncations),
            )
        )
    return minari.create_dataset_from_buffers(
        "walk-v0", episodes, observation_space=env.observation_space, action_space=env.action_space
    )


@pytest.mark.filterwarnings("ignore::UserWarning:minari")  # It asks for an author and a link.
class TestMinari:
    @pytest.fixture(autouse=True)
    def local_datasets(self, tmp_path, monkeypatch):
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    @pytest.mark.parametrize("kind", ["box", "dict", "tuple"])
    def test_every_step_arrives(self, kind):
        buffer = presets.fifo(100)
        assert fill_from_minari(buffer, make_minari_dataset(kind), task=3) == sum(LENGTHS)
        rows = buffer.contents()
        assert_true_to_walk(rows, cuts={(0, 2): 3})
        assert len(seen(rows)) == sum(LENGTHS)
        assert rows["action"].tolist() == (places(rows["obs"])[:, 2] % 2).tolist()
        assert rows["task"].tolist() == [3] * sum(LENGTHS)

    @pytest.mark.parametrize("preset", [presets.fifo, presets.reservoir])
    def test_episodes_stay_apart(self, preset):
        make_minari_dataset("box")
        buffer = preset(100, n_step=3, gamma=0.5, seed=0)
        fill_from_minari(buffer, "walk-v0")
        batch = buffer.sample(1000)
        assert_true_to_walk(batch, 3, 0.5, cuts={(0, 2): 3})
        assert len(seen(batch)) == sum(LENGTHS)

    @pytest.mark.parametrize("key", ["observations", "actions", "terminations"])
    @pytest.mark.parametrize("keep", [0, 2])
    def test_a_damaged_episode_is_named_and_nothing_is_written(self, tmp_path, key, keep):
        dataset, buffer = make_minari_dataset("box"), presets.fifo(100)
        with h5py.File(tmp_path / "walk-v0/data/main_data.hdf5", "a") as file:
            values = file["episode_2"].pop(key)[:keep]
            file["episode_2"].update({key: values} if keep else {})
        with pytest.raises(ValueError, match=f"^episode 2: .*{key}"):
            fill_from_minari(buffer, dataset)
        assert len(buffer) == 0

    def test_some_episodes(self):
        episodes = make_minari_dataset("box").iterate_episodes([1, 3])
        buffer = presets.fifo(100)
        fill_from_minari(buffer, episodes)
        assert {episode for _, episode, _ in seen(buffer.contents())} == {1, 3}


def d4rl(episodes=4, tail=3):
    """Whole episodes and then `tail` steps, with flags as floats in columns of shape (n, 1)."""
    counts = [length(0, episode) for episode in range(episodes)] + [tail]
    obs = np.array([(0, e, step) for e, count in enumerate(counts) for step in range(count)], float)
    truth = outcomes(obs)
    return {
        "observations": obs,
        "actions": obs[:, 2:].copy(),
        "rewards": truth["reward"][:, None],
        "terminals": truth["terminated"][:, None].astype(np.float32),
        "timeouts": truth["truncated"][:, None].astype(np.float32),
        "next_observations": truth["next_obs"].astype(float),
    }


def without(arrays, *names):
    return {name: array for name, array in arrays.items() if name not in names}


@pytest.mark.parametrize("absent", [(), ("timeouts",)])
def test_d4rl_with_next_observations(absent):
    arrays, buffer = without(d4rl(), *absent), presets.fifo(100, n_step=3, gamma=0.5, seed=0)
    assert fill_from_dataset(buffer, arrays) == len(arrays["rewards"])
    batch = buffer.sample(1000)
    assert_true_to_walk(batch, 3, 0.5, cuts={(0, 4): 3})
    assert len(seen(batch)) == len(arrays["rewards"])
    assert torch.equal(batch["action"], batch["obs"][:, 2:])


@pytest.mark.parametrize("episodes", [4, 1600])  # The second is read in three chunks.
def test_d4rl_without_next_observations(episodes, tmp_path):
    buffer = presets.fifo(10_000)
    with h5py.File(tmp_path / "walk.hdf5", "w") as file:
        file.update(without(d4rl(episodes), "next_observations"))
        written = fill_from_dataset(buffer, file, task=5, again=file["actions"])

    expected = []
    for episode in range(episodes + 1):
        terminates = episode % 2 == 0 and episode < episodes
        count = (length(0, episode) if episode < episodes else 3) - (not terminates)
        for step in range(count):
            terminal, cut = (step == count - 1 and ends for ends in (terminates, not terminates))
            reward = pay(0, episode, step)
            expected.append([episode, step, episode, step + (not terminal), reward, terminal, cut])
    rows = buffer.contents()
    columns = [rows[name] for name in ("reward", "terminated", "truncated")]
    found = torch.column_stack([rows["obs"][:, 1:], rows["next_obs"][:, 1:], *columns])
    assert found.tolist() == expected
    assert written == len(expected)
    assert torch.equal(rows["again"], rows["action"])
    assert set(rows["task"].tolist()) == {5}


def test_d4rl_slices_stay_within_episodes_and_datasets():
    buffer = presets.slices(100, 2, seed=0)
    for _ in range(2):
        fill_from_dataset(buffer, without(d4rl(), "next_observations"))
    obs = buffer.sample(1000)["obs"]
    assert (obs[:, 1] - obs[:, 0]).unique(dim=0).tolist() == [[0, 0, 1]]


@pytest.mark.parametrize(
    "arrays, fields, message",
    [
        (without(d4rl(), "terminals"), {}, r"lacks \['terminals'\]"),
        ({**d4rl(), "actions": np.zeros(3)}, {}, "'actions' has 3 rows"),
        ({**d4rl(), "timeouts": np.full(25, 0.5)}, {}, "'timeouts' must hold only 0 and 1"),
        ({**d4rl(), "rewards": np.zeros((25, 2))}, {}, "'rewards' must have shape"),
        (d4rl(), {"task": [1, 2]}, "'task' has 2 rows"),
        (d4rl(), {"reward": 1}, "would overwrite"),
    ],
)
def test_bad_arrays_write_nothing(arrays, fields, message):
    buffer = presets.fifo(100)
    with pytest.raises(ValueError, match=message):
        fill_from_dataset(buffer, arrays, **fields)
    assert len(buffer) == 0
