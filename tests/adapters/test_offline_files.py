"""Datasets in each library's layout, written here from episodes whose transitions are known."""

import pickle
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch

from rlblocks import presets
from rlblocks.adapters.offline import fill_from_dataset

pytestmark = pytest.mark.filterwarnings("error")

# Each episode's steps, and whether it terminates. Step t of episode e sees 10 e + t + 1.
EPISODES = [(3, False), (2, True), (1, False), (1, True), (4, True), (2, False)]
LENGTHS = [steps for steps, _ in EPISODES]


def episodes(count=6):
    made = []
    for number in range(count):
        steps, terminal = EPISODES[number % len(EPISODES)]
        seen = (10 * number + 1 + np.arange(steps + 1.0))[:, None]
        last = np.arange(steps) == steps - 1
        made.append(
            SimpleNamespace(
                seen=seen,
                obs=seen[:-1],
                next_obs=seen[1:],
                action=-seen[:-1],
                reward=2 * seen[:-1, 0],
                terminal=terminal,
                last=last,
                terminated=last & terminal,
                truncated=last & (not terminal),
            )
        )
    return made


def joined(**keys):
    return {key: np.concatenate([vars(e)[name] for e in episodes()]) for key, name in keys.items()}


def table(**keys):
    return joined(observations="obs", actions="action", rewards="reward", **keys)


def expected(count=6, after_terminal=None, terminal=True):
    """(obs, next_obs, terminated, truncated). `after_terminal` is for data without last obs."""
    rows = []
    for episode in episodes(count):
        ends = episode.terminal and terminal
        seen = episode.seen[:, 0].tolist()
        if after_terminal:
            seen = seen[:-1] + [after_terminal(seen[-2])] * ends
        for t in range(len(seen) - 1):
            last = t == len(seen) - 2
            rows.append([seen[t], seen[t + 1], last and ends, last and not ends])
    return rows


def all_terminal(rows):
    return [[obs, later, end or cut, False] for obs, later, end, cut in rows]


def own_obs(obs):
    return obs


def zero(obs):
    return 0


def found(dataset, part=lambda obs: obs, **fields):
    buffer = presets.fifo(1000)
    written = fill_from_dataset(buffer, dataset, **fields)
    rows = buffer.contents()
    obs, next_obs = part(rows.obs), part(rows.next_obs)
    assert written == len(rows) and torch.equal(rows.action, -obs)
    assert "reward" not in rows or torch.equal(rows.reward, 2 * obs[:, 0])
    return torch.column_stack([obs, next_obs, rows.terminated, rows.truncated]).tolist()


def flat(tree, above=""):
    if not isinstance(tree, dict):
        return {above[1:]: tree}
    return {k: v for key, part in tree.items() for k, v in flat(part, f"{above}/{key}").items()}


@pytest.fixture
def hdf5(tmp_path):
    def write(tree):
        with h5py.File(tmp_path / "data.h5", "w") as file:
            file.update(flat(tree))
        return tmp_path / "data.h5"

    return write


@pytest.fixture
def npz(tmp_path):
    def write(tree):
        np.savez_compressed(tmp_path / "data.npz", **flat(tree))
        return tmp_path / "data.npz"

    return write


# Flags


@pytest.mark.parametrize("timeouts", [[0] * 6, [0, 0, 0, 1, 0, 0], [0, 1, 0, 0, 0, 0]])
@pytest.mark.parametrize("preset", [presets.fifo, presets.reservoir])
def test_a_gap_ends_an_episode_whatever_the_timeouts_say(timeouts, preset):
    obs = np.array([0.0, 1, 2, 10, 11, 12])
    arrays = {"observations": obs, "next_observations": obs + 1, "actions": obs}
    arrays |= {"rewards": [1, 1, 1, 100, 100, 100], "terminals": [0] * 6, "timeouts": timeouts}
    buffer = preset(10, n_step=2, gamma=1.0, seed=0)
    with pytest.warns(UserWarning, match="1 of 6 steps, first at row 2") as said:
        fill_from_dataset(buffer, arrays)
    assert said[0].filename == __file__
    batch = buffer.sample(200)
    assert set(batch.reward[batch.obs == 2].tolist()) == {1}


def test_observations_of_two_precisions_have_no_gaps():
    arrays = table(terminals="terminated", next_observations="next_obs")
    arrays["observations"] = (arrays["observations"] / 3).astype(np.float32)
    arrays["next_observations"] /= 3
    fill_from_dataset(buffer := presets.fifo(100), arrays)
    assert buffer.contents().truncated.tolist() == [row[3] for row in expected()]


def test_shuffled_transitions_are_never_joined():
    arrays = {k: v[::-1] for k, v in table(terminals="terminated", next_obs="next_obs").items()}
    buffer = presets.reservoir(100, n_step=3, gamma=0.5)
    with pytest.warns(UserWarning, match="no flag ends the episode"):
        fill_from_dataset(buffer, arrays)
    assert buffer.contents().reward.tolist() == arrays["rewards"].tolist()


def starts(arrays):
    return arrays | {"episode_starts": np.roll(arrays["episode_starts"], 1)}


FLAGS = {
    "d4rl": table(terminals="terminated", timeouts="truncated"),
    "gymnasium": table(terminations="terminated", truncations="truncated"),
    "mixed": table(terminals="terminated", truncations="truncated"),
    "ours": joined(**{k: k for k in ("obs", "action", "reward", "terminated", "truncated")}),
    "dones beside terminals": table(terminals="terminated", dones="last"),
    "dones beside timeouts": table(dones="last", timeouts="truncated"),
    "empty timeouts": table(terminals="terminated", truncations="truncated")
    | {"timeouts": [0] * 13},
    "ids": table(terminals="terminated") | {"episode_id": np.repeat([*"abcdef"], LENGTHS)},
    "capitals": {key.title(): v for key, v in table(terminals="terminated", done="last").items()},
    "starts": starts(table(terminals="terminated", episode_starts="last")),
    "jaxrl": table(dones_float="last") | {"masks": 1.0 - joined(x="terminated")["x"]},
    "masks of actions": table(terminals="terminated", dones="last") | {"masks": np.ones((13, 2))},
}


@pytest.mark.parametrize("arrays", FLAGS.values(), ids=FLAGS)
def test_ends_under_other_names(arrays):
    assert found(arrays) == expected(after_terminal=own_obs)
    assert found(arrays | joined(next_observations="next_obs")) == expected()


def test_ends_under_an_unknown_name_are_refused():
    with pytest.raises(ValueError, match=r"lacks \['terminals'\].*'finished'"):
        found(table(finished="last"))


# Layouts


def test_d4rl_files(hdf5, npz):
    arrays = FLAGS["d4rl"] | {"infos": {"qpos": np.zeros(13)}, "metadata": {"iteration": 5}}
    for path in hdf5(arrays), str(npz(arrays)):
        assert found(path) == expected(after_terminal=own_obs)
        assert fill_from_dataset(presets.fifo(20), path) == 10


@pytest.mark.parametrize("parts", [False, True])
def test_d3rlpy(hdf5, parts):
    file = {"columns": ["observations", "actions", "rewards", "terminated"], "num_episodes": 12}
    listed = []
    for i, e in enumerate(episodes(12)):
        arrays = {"actions": e.action, "rewards": e.reward[:, None], "terminated": e.terminal}
        seen = {f"observations_{i}_0": 0 * e.obs, f"observations_{i}_1": e.obs}
        file |= seen if parts else {f"observations_{i}": e.obs}
        file |= {f"{key}_{i}": value for key, value in arrays.items()}
        listed.append(SimpleNamespace(observations=[*seen.values()] if parts else e.obs, **arrays))
    for dataset in hdf5(file | {"version": "2.1"}), listed, iter(listed):
        assert found(dataset, lambda obs: obs[1] if parts else obs) == expected(12, zero)
    del file["actions_7"]
    with pytest.raises(ValueError, match="episode 7: the file lacks 'actions_7'"):
        found(hdf5(file))


def test_d3rlpys_first_format(hdf5):
    arrays = table(terminals="terminated", episode_terminals="last")
    assert found(hdf5(arrays)) == expected(after_terminal=zero)
    arrays["episode_terminals"][-1] = False
    assert found(hdf5(arrays)) == expected(5, zero)


def robomimic(with_next=True):
    demos = {}
    for i, e in enumerate(episodes(12)):
        demo = {"actions": e.action, "rewards": e.reward, "dones": e.terminated.astype(int)}
        demo |= {"states": e.obs, "obs": {"pos": e.obs, "image": np.zeros((len(e.obs), 2, 2))}}
        demo |= {"next_obs": demo["obs"] | {"pos": e.next_obs}} if with_next else {}
        demos[f"demo_{i}"] = demo
    return {"data": demos, "mask": {"train": [b"demo_0", b"demo_1"]}}


def pos(obs):
    return obs["pos"]


def test_robomimic(hdf5):
    assert found(hdf5(robomimic(with_next=False)), pos) == expected(12, own_obs)
    path = hdf5(robomimic())
    assert found(path, pos) == expected(12)
    with h5py.File(path) as file:
        assert found(file["data"], pos) == expected(12)
        assert found([file["data"][name] for name in file["mask/train"]], pos) == expected(2)


def test_robomimics_successes_within_a_demonstration_are_terminal():
    file = robomimic()
    file["data"]["demo_4"]["dones"][1:] = 1
    assert [row[0] for row in found(file, pos) if row[2] and 40 < row[0] < 50] == [42, 43, 44]


def test_ogbench(npz):
    seen = np.concatenate([e.seen for e in episodes()])
    stops = np.concatenate([np.append(0 * e.last, 1) for e in episodes()])
    raw = {"observations": seen, "actions": -seen, "terminals": stops, "qpos": seen}
    compact = raw | {"valids": 1.0 - stops, "terminals": np.maximum(stops, np.roll(stops, -1))}
    regular = joined(observations="obs", actions="action", next_observations="next_obs")
    regular |= joined(terminals="last")
    for dataset in npz(raw), compact, regular:
        assert found(dataset) == expected(terminal=False)
        assert found(dataset, dones="terminated") == all_terminal(expected())

    # For one task, it has rewards, and `masks` is 0 at a success.
    masks = 1.0 - joined(x="terminated")["x"]
    assert found(regular | joined(rewards="reward") | {"masks": masks}) == expected()
    compact |= {"rewards": 2 * seen[:, 0], "masks": np.ones(len(seen))}
    compact["masks"][stops == 0] = masks
    assert found(compact) == expected()


def imitation(count, **keys):
    made = episodes(count)
    file = {key: np.concatenate([vars(e)[name] for e in made]) for key, name in keys.items()}
    file["indices"] = np.cumsum([len(e.obs) for e in made[:-1]])
    file["infos"] = np.array([{}] * len(file["acts"]))  # pickled, and never to be opened
    return file | {"terminal": [e.terminal for e in made]}


@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize("rewards", [{}, {"rews": "reward"}])
def test_imitation(npz, count, rewards):
    assert found(npz(imitation(count, obs="seen", acts="action", **rewards))) == expected(count)


def test_lists_of_episodes():
    made = episodes()
    objects = [SimpleNamespace(obs=e.seen, acts=e.action, terminal=e.terminal) for e in made]
    assert found(objects) == expected()
    dicts = [
        {"observations": e.obs, "next_observations": e.next_obs, "actions": e.action}
        | {"rewards": e.reward, "terminals": e.terminated}
        for e in made
    ]
    assert found(dicts) == expected()
    for dataset in dicts, iter(dicts):
        fill_from_dataset(buffer := presets.fifo(20), dataset, place=np.arange(13), task=2)
        assert buffer.contents().place.tolist() == list(range(13))


NESTINGS = {
    "dict": (lambda obs: {"pos": obs, "more": {"twice": 2 * obs}}, pos),
    "tuple": (lambda obs: (0 * obs, obs), lambda obs: obs[1]),
    "list of dicts": (lambda obs: [{"pos": row} for row in obs], pos),
    "array of dicts": (lambda obs: np.array([{"pos": row} for row in obs]), pos),
    "saved dict": (lambda obs: np.array({"pos": obs}), pos),
    "records": (lambda obs: obs.copy().view([("pos", float, (1,))])[:, 0], pos),
    "integer keys": (lambda obs: {3: obs}, lambda obs: obs["3"]),
    "rows in a tuple": (tuple, own_obs),
    "lists": (np.ndarray.tolist, own_obs),
    "tensor": (lambda obs: torch.tensor(obs, requires_grad=True), own_obs),
}


@pytest.mark.parametrize(("nest", "part"), NESTINGS.values(), ids=NESTINGS)
def test_nested_observations(nest, part):
    arrays = FLAGS["d4rl"] | {"observations": nest(FLAGS["d4rl"]["observations"])}
    assert found(arrays, part) == expected(after_terminal=own_obs)
    del arrays["timeouts"]
    assert found(arrays | {"next_obs": nest(joined(x="next_obs")["x"])}, part) == expected()


def test_nested_observations_in_files(hdf5, npz):
    arrays = FLAGS["d4rl"] | {"observations": NESTINGS["dict"][0](FLAGS["d4rl"]["observations"])}
    for path in hdf5(arrays), npz(arrays):
        assert found(path, pos) == expected(after_terminal=own_obs)


def test_observations_declared_as_objects_stay_whole():
    buffer = presets.fifo(20, fields={"obs": object, "next_obs": object})
    if not hasattr(buffer, "declared_fields"):
        pytest.skip("the buffer does not tell what is declared")
    arrays = table(terminals="terminated", next_observations="next_obs")
    for key in "observations", "next_observations":
        arrays[key] = [{1: np.ones(int(row[0]))} for row in arrays[key]]
    fill_from_dataset(buffer, arrays)
    rows = buffer.contents()
    sizes = [[len(obs[1]) for obs in rows[name]] for name in ("obs", "next_obs")]
    assert list(map(list, zip(*sizes, rows.terminated, rows.truncated, strict=True))) == expected()


# What goes wrong


@pytest.mark.parametrize(
    "damage, message",
    [
        ({"actions": np.zeros((3, 1))}, "'actions' has 3 rows, but 'rewards' has 4"),
        (
            {"actions": np.zeros((4, 2))},
            r"a step's 'action' has shape \[2\], but in 'demo_0' .*\[1\]",
        ),
        ({"dones": [0, 0, 2, 1]}, "'dones' must hold only 0 and 1, but row 2 holds 2"),
        ({"dones": [0, 1]}, "'dones' has 2 rows"),
        ({"next_obs": {"pos": np.zeros((4, 1))}}, "a step's 'next_obs/image' is absent"),
        ({"obs": {"pos": np.zeros((2, 1))}}, "'obs/pos' has 2 rows"),
        ({"obs": {}}, r"the dataset lacks \['observations'\]; it has .*'states'"),
        ({"rewards": {}}, "a step's 'reward' is absent"),
    ],
)
def test_a_damaged_episode_is_named_and_nothing_is_written(hdf5, damage, message):
    file, buffer = robomimic(), presets.fifo(100)
    file["data"]["demo_10"] |= damage
    with pytest.raises(ValueError, match=f"^'demo_10': {message}"):
        fill_from_dataset(buffer, hdf5(file))
    assert len(buffer) == 0


def test_an_iterator_of_episodes_is_checked_before_anything_is_written():
    demos, buffer = list(robomimic()["data"].values()), presets.fifo(100)
    demos[2]["dones"] = [7]
    with pytest.raises(ValueError, match=r"^episode 2: 'dones' must hold only 0 and 1"):
        fill_from_dataset(buffer, iter(demos))
    assert len(buffer) == 0


def test_rows_that_the_buffer_refuses_are_located():
    demos = list(robomimic()["data"].values())
    demos[1]["actions"] = np.full((2, 1), 0.5)
    with pytest.raises(ValueError, match=r"^episode 1, rows 0 to 1: .*cannot hold 0.5.* 3 steps"):
        fill_from_dataset(presets.fifo(100, fields={"action": torch.int64}), demos)


def test_bytes_that_cannot_be_read_are_located(hdf5):
    with h5py.File(path := hdf5(robomimic()), "a") as file:
        demo = file["data/demo_4"]
        actions = demo.create_dataset("packed", data=demo.pop("actions")[:], compression="gzip")
        actions.id.write_direct_chunk((0, 0), b"not gzip")
        demo.move("packed", "actions")
    with pytest.raises(ValueError, match=r"^'demo_4': .*data\.h5"):
        fill_from_dataset(buffer := presets.fifo(100), path)
    assert len(buffer) == 0


@pytest.mark.parametrize("start", [8, 100, 200, 700, 1000, 1500])
@pytest.mark.parametrize("tree", [FLAGS["d4rl"], robomimic()], ids=["table", "episodes"])
def test_a_zeroed_hdf5_file_is_named(hdf5, tree, start):
    whole = (path := hdf5(tree)).read_bytes()
    path.write_bytes(whole[:start].ljust(len(whole), b"\0"))
    for dataset in path, [path]:
        with pytest.raises(ValueError, match=r"data\.h5"):
            fill_from_dataset(buffer := presets.fifo(100), dataset)
        assert len(buffer) == 0


def test_a_buffer_that_cannot_fit_raises_its_own_error():
    arrays = FLAGS["d4rl"] | {"actions": np.zeros((13, 10**6), np.uint8)}
    with pytest.raises(MemoryError, match="lower the capacity"):
        fill_from_dataset(presets.fifo(10**7), arrays)


def test_a_damaged_row_is_named():
    rows = FLAGS["d4rl"]["observations"].tolist()
    rows[5] = [1, 2]
    with pytest.raises(ValueError, match="row 5 of 'observations'"):
        found(FLAGS["d4rl"] | {"observations": rows})


@pytest.mark.parametrize(
    "damage, message",
    [
        ({"indices": [3, 2, 6, 7, 11]}, "'indices' must rise"),
        ({"terminal": [True]}, "'terminal' has 1 rows, but 'indices' marks 6 episodes"),
        ({"obs": np.zeros((13, 1))}, "'obs' has 13 rows, but 13 steps in 6 episodes need 19"),
    ],
)
def test_a_damaged_imitation_file(damage, message):
    with pytest.raises(ValueError, match=message):
        found(imitation(6, obs="seen", acts="action") | damage)


def test_paths_that_cannot_be_read(tmp_path, hdf5, npz):
    for path in hdf5(FLAGS["d4rl"]), npz(FLAGS["d4rl"]):
        path.write_bytes(path.read_bytes()[:-100])
        with pytest.raises(ValueError, match=f"{path.name} is damaged or incomplete"):
            found(path)
    with pytest.raises(ValueError, match=r"'observations' cannot be read.*if you trust the file"):
        found(npz(FLAGS["d4rl"] | {"observations": np.array([{}] * 13)}))
    (tmp_path / "data.pkl").write_bytes(pickle.dumps(FLAGS["d4rl"]))
    torch.save({}, tmp_path / "data.pt")
    for name in "data.pkl", "data.pt":
        with pytest.raises(ValueError, match="if you trust it, load it yourself"):
            found(tmp_path / name)
    (tmp_path / "empty").mkdir()
    with pytest.raises(ValueError, match="is a folder"):
        found(tmp_path / "empty")
    with pytest.raises(FileNotFoundError):
        found(tmp_path / "absent.h5")
    with pytest.raises(TypeError, match="must be a path, a mapping of arrays or a list"):
        found(None)


def test_a_writer_stands_in_for_the_buffer():
    buffer = presets.fifo(20)
    assert fill_from_dataset(buffer.writer(), FLAGS["d4rl"]) == len(buffer) == 10
