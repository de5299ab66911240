"""Group replay for GRPO (Shao et al., 2024): the completions of one prompt are drawn together.

A row is a completion, and a group is an episode that is exactly one slice long. So a batch is
`[groups, group_size, longest]`, and a group that has lost a row is never drawn.
"""

import torch

from rlblocks import Buffer, PrioritizedSampler, Ragged, Slice, TimeFields


def group_spread(rows, table):
    return rows["spread"]


def make(groups, group_size, **options):
    tokens, logprobs = Ragged(torch.int64), Ragged(torch.float32)
    return Buffer(
        groups * group_size,
        fields={"prompt": tokens, "completion": tokens, "logprobs": logprobs},
        priorities={"score": group_spread},
        sampler=PrioritizedSampler("score", alpha=1, beta=0, eps=0, replace=False),
        readers=[Slice(group_size)],
        time_fields=TimeFields(terminated="last", truncated=None),
        **options,
    )


def add_group(buffer, prompt, completions, logprobs, rewards, version):
    """Takes a list of completions, the log-probabilities that their tokens were drawn with, and
    the version of that policy. Returns whether the group was kept."""
    rewards, size = torch.as_tensor(rewards, dtype=torch.float32), buffer.readers[0].length
    if rewards.shape != (size,) or not rewards.isfinite().all():
        raise ValueError(f"a group needs {size} finite rewards, got {rewards.tolist()}")
    if [*map(len, completions)] != [*map(len, logprobs)]:
        raise ValueError("each token of a completion needs its log-probability")
    if rewards.max() == rewards.min():  # their computed deviation may be above 0
        return False
    gains = rewards - rewards.mean()
    rows = {"prompt": [prompt] * size, "completion": completions, "logprobs": logprobs}
    rows |= {"reward": rewards, "advantage": gains / gains.std(), "version": [version] * size}
    buffer.extend(
        rows | {"spread": gains.abs().mean().expand(size), "last": torch.arange(size) == size - 1}
    )
    return True


def sample(buffer, groups, oldest_version):
    """Up to so many different groups, or `None` if none is left. Drops older versions first."""
    table = buffer.table
    if "version" in table:
        buffer.remove(table.ids[table["version"] < oldest_version])
    count = min(groups, int(table.drawable_count))
    return buffer.sample(count) if count else None
