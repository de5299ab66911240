"""What each library's rows and flags mean, and what must be said where the data does not."""

import collections
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rlblocks import Buffer, FrameStack, TimeFields, presets
from rlblocks.adapters.gymnasium import Recorder
from rlblocks.adapters.offline import fill_from_dataset
from tests.adapters.test_offline_files import (
    FLAGS,
    LENGTHS,
    all_terminal,
    episodes,
    expected,
    found,
    imitation,
    joined,
    own_obs,
    starts,
    table,
)
from tests.adapters.walk import Walk

pytestmark = pytest.mark.filterwarnings("error")
NOISY = TimeFields(continuous=False)


def refused(dataset, message, buffer=None, **options):
    buffer = presets.fifo(100) if buffer is None else buffer
    with pytest.raises(ValueError, match=message):
        fill_from_dataset(buffer, dataset, **options)
    assert len(buffer) == 0


def end_to_end(parts):
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def with_limit(limit):
    """Of `expected`, if every episode shorter than `limit` terminates."""
    lengths = np.repeat(LENGTHS, LENGTHS)
    rows = zip(all_terminal(expected()), lengths, strict=True)
    return [[a, b, end and n < limit, end and n == limit] for (a, b, end, _), n in rows]


# ExORL and DrQ-v2


def exorl(episode, dummy=0.0):
    return {
        "observation": episode.seen,
        "action": np.insert(episode.action, 0, dummy, axis=0),
        "reward": np.insert(episode.reward, 0, 7 + dummy)[:, None],  # ExORL relabels the first too.
        "discount": 1.0 - np.insert(episode.terminated, 0, False)[:, None],
        "physics": episode.seen,
    }


@pytest.mark.parametrize("dummy", [0.0, np.nan])
def test_exorl_episodes(dummy):
    made = [exorl(episode, dummy) for episode in episodes()]
    assert found(made) == found(iter(made)) == expected()
    assert found(made[0]) == expected(1)


def test_exorl_files(tmp_path):
    for number, episode in enumerate(episodes(12)):
        np.savez_compressed(tmp_path / f"episode_{number}_{len(episode.obs)}", **exorl(episode))
    (tmp_path / "._episode_0_3.npz").write_bytes(b"left by macOS")
    (tmp_path / "notes.txt").write_text("no data")
    assert found(tmp_path) == expected(12)
    assert found(tmp_path / "episode_0_3.npz") == expected(1)
    assert found(map(str, sorted(tmp_path.glob("episode_[01]_*")))) == expected(2)
    np.savez(tmp_path / "episode_99_2", **exorl(episodes()[0]) | {"action": np.zeros((2, 1))})
    refused(tmp_path, r"episode_99_2\.npz: 'action' has 2 rows")


def test_time_steps_of_many_episodes():
    arrays = end_to_end([exorl(episode) for episode in episodes()])
    step_type = np.concatenate([[0, *[1] * (steps - 1), 2] for steps in LENGTHS])
    assert found(arrays | {"step_type": step_type}) == expected()
    assert found(arrays | {"episode_id": np.cumsum(step_type == 0)}) == expected()


def test_exorl_episodes_end_to_end_need_their_length():
    made = [exorl(episode) for episode in episodes(12)[::6]]  # Each times out after 3 steps.
    made = [each | {"action": each["action"] / 7} for each in made]
    refused(end_to_end(made), "pass time_limit=")
    buffers = presets.fifo(9), presets.fifo(9)
    assert fill_from_dataset(buffers[0], end_to_end(made), time_limit=3) == 6
    fill_from_dataset(buffers[1], made)
    torch.testing.assert_close(*(buffer.contents().fields for buffer in buffers))


def test_dummies_that_are_not_certain_must_be_named():
    made = [exorl(episode, dummy=5) for episode in episodes()]
    refused(made, "pass dummy_first=True")
    assert found(made, dummy_first=True) == expected()

    bare = [{key: exorl(e)[key] for key in ("observation", "action")} for e in episodes()]
    bare = [each | {"reward": -2 * each["action"]} for each in bare]
    refused(bare, "pass dummy_first=True")
    refused(bare[0], "pass dummy_first=True")
    assert found(bare[0], dummy_first=True) == expected(1)
    assert found(bare, dummy_first=True) == expected(terminal=False)
    assert fill_from_dataset(presets.fifo(20), bare, dummy_first=False) == 13


@pytest.mark.parametrize(
    "names", ["obs action reward discount", "observations actions rewards discounts", "obs act rew"]
)
def test_dummies_under_other_names_must_be_named(names):
    arrays = [[0.0, 1, 2, 3], [0, 0.5, 1.5, 2.5], [0, 1, 2, 3], [1, 1, 1, 1]]
    episode = dict(zip(names.split(), map(np.array, arrays), strict=False))
    refused([episode, episode], "pass dummy_first=True")
    refused(end_to_end([episode] * 2), "pass dummy_first=True", dones="truncated", time_limit=4)
    fill_from_dataset(buffer := presets.fifo(9), [episode], dummy_first=True)
    assert buffer.contents().action.tolist() == [0.5, 1.5, 2.5]


def test_a_discrete_action_may_be_zero_at_first():
    episode = {"obs": np.arange(3.0), "actions": np.arange(3), "rewards": np.arange(3)}
    assert fill_from_dataset(presets.fifo(9), [episode]) == 2


def test_a_layout_is_known_in_any_letter_case():
    for layout in exorl, rlds:
        assert (
            found([{k.upper(): v for k, v in layout(e).items()} for e in episodes()]) == expected()
        )


def test_episodes_without_dummies():
    made = [{"observation": e.obs, "action": e.action, "reward": e.reward} for e in episodes()]
    assert found(made) == expected(after_terminal=own_obs, terminal=False)
    made[0] |= {"action": 0 * made[0]["action"], "reward": 0 * made[0]["reward"]}
    assert fill_from_dataset(presets.fifo(20), made) == 7

    made = [{"observation": e.obs, "action": e.action, "reward": e.reward} for e in episodes()]
    made = [each | {"discount": 1 - e.terminated} for each, e in zip(made, episodes(), strict=True)]
    assert found(made, dummy_first=False) == expected(after_terminal=own_obs)
    refused(FLAGS["d4rl"] | joined(next_obs="next_obs"), "dummy_first is for", dummy_first=True)


# RLDS


def rlds(episode):
    rows = np.arange(len(episode.seen))
    return {
        "observation": episode.seen,
        "action": np.append(episode.action, [[np.nan]], axis=0),
        "reward": np.append(episode.reward, np.nan),
        "discount": np.append(1.0 - episode.terminated, 0),
        "is_first": rows == 0,
        "is_last": rows == rows[-1],
        "is_terminal": (rows == rows[-1]) & episode.terminal,
    }


@pytest.mark.parametrize("absent", ["", "is_first", "is_last", "is_terminal", "discount"])
def test_rlds(absent):
    made = [{key: v for key, v in rlds(e).items() if key != absent} for e in episodes()]
    by_step = [
        [dict(zip(m, row, strict=True)) for row in zip(*m.values(), strict=True)] for m in made
    ]
    assert found(end_to_end(made)) == found(made) == expected()
    assert found([{"steps": steps, "episode_id": 3} for steps in made]) == expected()
    assert found({"steps": iter(steps)} for steps in by_step) == expected()


def test_rlds_that_states_its_alignment():
    arrays = end_to_end([rlds(episode) for episode in episodes()])
    shifted = arrays | {key: np.roll(arrays[key], 1, axis=0) for key in ("action", "reward")}
    sar, ars, rsa = ({"alignment": np.full(19, number)} for number in (2, 3, 4))
    assert found(arrays | sar) == found(shifted | ars) == expected()
    refused(arrays | rsa, "shift them to SAR or ARS")


def test_rlds_that_does_not_say_what_is_terminal():
    arrays = end_to_end([rlds(episode) for episode in episodes()])
    del arrays["is_terminal"], arrays["discount"]
    refused(arrays, "dones='terminated'")
    assert found(arrays, dones="truncated") == expected(terminal=False)
    assert found(arrays, time_limit=4) == with_limit(4)


def test_rlds_with_one_row_episodes_and_an_unfinished_one():
    obs = np.array([[5.0], [1], [2], [7], [8], [9]])
    arrays = {"observation": obs, "action": -obs, "is_last": [1, 0, 1, 0, 0, 0]}
    assert found(arrays | {"is_terminal": [1, 0, 1, 0, 0, 0]}) == [
        [1, 2, True, False],
        [7, 8, False, False],
        [8, 9, False, True],
    ]


# RLlib and Stable-Baselines


@pytest.mark.parametrize(
    "flags",
    [
        {"dones": "terminated"},
        {"terminateds": "terminated"},
        {"terminateds": "terminated", "truncateds": "truncated"},
    ],
)
@pytest.mark.parametrize("ids", [[7, 8, 9, 7, 8, 9], [*"abcdef"]])
def test_rllib(flags, ids):
    arrays = joined(obs="obs", new_obs="next_obs", actions="action", rewards="reward", **flags)
    arrays["eps_id"] = np.repeat(ids, LENGTHS)
    assert found(arrays) == expected()
    batches = [{key: v[part].tolist() for key, v in arrays.items()} for part in np.s_[:6, 6:]]
    assert found([batch | {"type": "SampleBatch"} for batch in batches]) == expected()


def test_a_data_frame_and_a_list_of_steps():
    arrays = joined(obs="obs", new_obs="next_obs", actions="action", rewards="reward")
    arrays |= joined(terminateds="terminated", truncateds="truncated")
    steps = [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]
    assert found(steps) == found(iter(steps)) == expected()
    assert (
        found(pytest.importorskip("pandas").DataFrame(steps, index=range(13, 0, -1))) == expected()
    )


def test_steps_in_any_container():
    arrays = joined(obs="obs", obs_next="next_obs", act="action", rew="reward")
    arrays |= joined(terminated="terminated", truncated="truncated")
    Step = collections.namedtuple("Step", arrays)
    steps = [Step(*row) for row in zip(*arrays.values(), strict=True)]
    by_episode = [steps[end - n : end] for n, end in zip(LENGTHS, np.cumsum(LENGTHS), strict=True)]
    tensors = [{key: torch.tensor(v) for key, v in step._asdict().items()} for step in steps]
    records = np.array(steps, [(key, v.dtype, v.shape[1:]) for key, v in arrays.items()])
    for dataset in collections.deque(steps), by_episode, dict(enumerate(by_episode)), records:
        assert found(dataset) == expected()
    assert found(tuple(tensors)) == expected()
    refused([arrays | {"next": {"done": arrays["terminated"]}}], "adapters.torchrl")
    assert found(pytest.importorskip("tensordict").TensorDict(arrays, len(steps))) == expected()


def test_an_id_ends_an_episode_where_the_observations_show_no_gap():
    arrays = dict.fromkeys(["obs", "new_obs", "actions"], np.zeros((4, 1)))
    arrays |= {"rewards": [0] * 4, "eps_id": [7, 7, 8, 8]}
    for flags in {}, {"dones": [0] * 4}:
        assert [row[3] for row in found(arrays | flags)] == [False, True, False, True]
    del arrays["new_obs"]
    refused(arrays | {"eps_id": [7, 8, 7, 8]}, "sort the rows by episode")


def test_rllibs_episode_objects():
    made = [
        SimpleNamespace(
            get_observations=lambda e=e: list(e.seen),
            get_actions=lambda e=e: list(e.action),
            get_rewards=lambda e=e: list(e.reward),
            is_terminated=e.terminal,
        )
        for e in episodes()
    ]
    assert found(made) == expected()


def test_stable_baselines_expert_files(tmp_path):
    arrays = starts(joined(obs="obs", actions="action", rewards="reward", episode_starts="last"))
    np.savez(path := tmp_path / "expert.npz", episode_returns=np.zeros(6), **arrays)
    assert found(path) == expected(after_terminal=own_obs, terminal=False)
    ends = [row[0] for row in found(path, dones="terminated") if row[2]]
    assert ends == [3, 12, 21, 31, 44, 52]
    assert [row[0] for row in found(path, time_limit=4) if row[2]] == [3, 12, 21, 31, 52]


def test_imitations_time_limits():
    assert found(imitation(6, obs="seen", acts="action") | {"terminal": [1] * 6}, time_limit=4) == (
        with_limit(4)
    )


def test_files_of_one_episode_each(tmp_path):
    for number, e in enumerate(episodes()):
        np.savez(tmp_path / str(number), obs=e.seen, actions=e.action, terminated=e.terminated)
    assert found(tmp_path) == expected()
    assert found(tmp_path / "0.npz") == expected(1)


# What the data leaves open


@pytest.mark.parametrize("key", ["dones", "done", "dones_float", "episode_terminals", "is_last"])
def test_dones_alone(key):
    arrays = table(next_observations="next_obs", **{key: "last"})
    edges = np.cumsum(LENGTHS)[:-1]
    listed = [{k: np.split(v, edges)[i] for k, v in arrays.items()} for i in range(6)]
    for dataset in arrays, listed, iter(listed):
        refused(dataset, "dones='terminated' or dones='truncated'")
    for dataset in arrays, listed:
        assert found(dataset, dones="terminated") == all_terminal(expected())
        assert found(dataset, time_limit=math.inf) == all_terminal(expected())
        assert found(dataset, dones="truncated") == expected(terminal=False)
        assert found(dataset, time_limit=4) == with_limit(4)
        refused(dataset, "time_limit is 3, but the episode", time_limit=3)
    assert found(listed[0] | {key: [0, 0, 0]}) == expected(1)  # No end, so nothing to ask.


@pytest.mark.parametrize("key", ["terminals", "masks", "dones"])
def test_no_next_observations_and_no_timeouts(key):
    obs = np.array([[1.0], [2], [3], [11], [12], [21], [22], [23], [31], [32], [33]])
    terminals = np.isin(obs, (12, 33))
    arrays = {"observations": obs, "actions": -obs, "rewards": 2 * obs, "terminals": terminals}
    timeouts = np.isin(obs, (3, 23))
    limited, endless = (found(arrays | {"timeouts": each}) for each in (timeouts, 0 * timeouts))
    arrays[key] = arrays.pop("terminals") ^ (key == "masks")
    options = {"dones": "terminated"} if key == "dones" else {}
    refused(arrays, "time_limit=math.inf", **options)
    assert found(arrays, time_limit=math.inf, **options) == endless
    assert found(arrays, time_limit=3, **options) == limited
    # Where every step is terminal, no time limit can hide.
    assert len(found(arrays | {key: np.full(11, key != "masks")}, **options)) == 11


def test_a_list_of_tables_hides_no_time_limit():
    arrays = table(terminals="terminated")
    refused([arrays], "pass time_limit=")
    assert found([arrays], time_limit=math.inf) == found(arrays, time_limit=math.inf)


def test_a_writer_is_filled_as_its_buffer_is():
    arrays = table(terminals="terminated", timeouts="truncated", next_observations="next_obs")
    arrays["next_observations"] += 0.25
    for options in {}, {"n_step": 2, "gamma": 0.5, "time_fields": NOISY}:
        direct, written = presets.fifo(20, **options), presets.fifo(20, **options)
        assert fill_from_dataset(direct, arrays) == fill_from_dataset(written.writer(), arrays)
        torch.testing.assert_close(written.contents().fields, direct.contents().fields)


def test_next_observations_that_differ_on_purpose():
    obs = np.arange(4.0)
    arrays = {"obs": obs, "next_obs": obs + 1.25, "actions": obs, "rewards": np.ones(4)}
    arrays["terminals"] = np.zeros(4)
    buffer = presets.fifo(9, n_step=3, gamma=1.0, time_fields=NOISY, seed=0)
    refused(arrays, "pass time_limit=", buffer)
    fill_from_dataset(buffer, arrays, time_limit=2)
    batch = buffer.sample(99)
    returns = torch.column_stack([batch.obs, batch.reward]).unique(dim=0)
    assert returns.tolist() == [[0, 2], [1, 1], [2, 2], [3, 1]]


def test_a_table_without_flags():
    arrays = table(next_observations="next_obs")
    refused(arrays, r"lacks \['terminals'\].*dones='truncated'")
    assert found(arrays, dones="truncated") == expected(terminal=False)
    assert found(arrays | joined(timeouts="last"), dones="truncated") == expected(terminal=False)


def test_episodes_of_ints_and_of_floats():
    made = [{"obs": obs, "actions": obs[1:], "rewards": obs[1:]} for obs in ([1, 2], [0.5, 1.5])]
    fill_from_dataset(buffer := presets.fifo(9), made)
    rows = buffer.contents()
    assert rows.obs.tolist() == [1, 0.5]
    assert rows.next_obs.tolist() == rows.action.tolist() == rows.reward.tolist() == [2, 1.5]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"dones": "terminated"}, "leave out dones="),
        ({"dones": np.zeros(13)}, "dones must be"),
        *[({"time_limit": limit}, "time_limit must be") for limit in (0, -1, 2.5, True, "9")],
    ],
)
def test_arguments_that_cannot_take_effect(options, message):
    refused(FLAGS["d4rl"], message, **options)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_rewards_that_are_not_finite(value):
    arrays = FLAGS["d4rl"] | {"rewards": np.where(np.arange(13) == 4, value, 0)}
    refused(arrays, r"step 4 is .*allow_nonfinite=True")
    fill_from_dataset(buffer := presets.fifo(20), arrays, allow_nonfinite=True)
    assert (~buffer.contents().reward.isfinite()).sum() == 1
    made = [exorl(episode) for episode in episodes()]
    made[-1]["reward"][-1] = value
    refused(iter(made), r"^episode 5: .*allow_nonfinite=True")


@pytest.mark.parametrize(
    "make",
    [
        presets.fifo,
        lambda capacity: presets.prioritized(capacity, n_step=3, gamma=0.5),
        lambda capacity: presets.fifo(capacity, frame_stack=2),
        lambda capacity: Buffer(capacity, readers=[FrameStack(2)], join="write"),
        lambda capacity: presets.fifo(capacity, frame_stack=2, time_fields=NOISY),
        lambda capacity: presets.slices(capacity, 2, frame_stack=2, ends="cross"),
    ],
)
def test_a_fifo_holds_every_step_or_refuses(make):
    for capacity in range(9, 16):
        fill_from_dataset(forced := make(capacity), FLAGS["d4rl"], allow_overflow=True)
        if len(forced) < 10:
            refused(FLAGS["d4rl"], "allow_overflow=True", make(capacity))
        else:
            assert fill_from_dataset(make(capacity), FLAGS["d4rl"]) == 10


def test_a_writer_is_refused_what_its_fifo_cannot_hold():
    with (buffer := presets.fifo(9)).writer() as writer:
        with pytest.raises(ValueError, match="allow_overflow=True"):
            fill_from_dataset(writer, FLAGS["d4rl"])
        assert len(buffer) == 0
    fill_from_dataset(
        (buffer := presets.fifo(13, frame_stack=2)).writer(), episode := exorl(episodes()[0])
    )
    assert len(buffer) == len(episode["action"]) - 1


def test_a_reservoir_chooses_among_more_steps_than_it_holds():
    assert fill_from_dataset(buffer := presets.reservoir(4), FLAGS["d4rl"]) == 10
    assert len(buffer) == 4


def test_a_dataset_that_can_be_read_only_once_is_not_taken_for_empty():
    class Once:
        remaining = map(exorl, episodes())

        def __iter__(self):
            return self.remaining

    refused(Once(), r"pass list\(dataset\)")


def test_a_recorders_episode_goes_on_across_a_fill():
    env = Recorder(Walk(), buffer := presets.fifo(50, n_step=2, gamma=0.5))
    env.reset()
    env.step(0)
    arrays = {"obs": np.ones((2, 3), "f"), "actions": [0], "rewards": [0.0]}
    with pytest.raises(ValueError, match="stream 0 is in use"):
        fill_from_dataset(buffer, arrays, stream=0)
    fill_from_dataset(buffer, arrays)
    env.step(0)
    assert buffer.contents().truncated.tolist() == [False, True, False]
