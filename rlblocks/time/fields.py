"""The fields that say what happened in a step."""

import attrs


@attrs.frozen(kw_only=True)
class TimeFields:
    """What the rows call these fields. Rows that are never truncated may set `truncated=None`."""

    obs: str = "obs"
    reward: str = "reward"
    next_obs: str = "next_obs"
    terminated: str = "terminated"
    truncated: str | None = "truncated"
