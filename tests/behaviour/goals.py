"""Steps with goals, and their rewards."""

NEVER = -1000.0  # the goal that the agent had


def distance(achieved, desired):
    return -(achieved - desired).abs().sum(-1)


def reached(achieved, desired):
    return (achieved == desired).all(-1)


def with_goals(rows):
    """Puts goals into the observations. A frame achieves its first number, less one."""

    def observation(frames):
        first = (frames[:, None] if frames.ndim == 1 else frames)[:, :1] * 1.0
        return {"seen": first, "achieved_goal": first - 1, "desired_goal": first * 0 + NEVER}

    return rows | {name: observation(rows[name]) for name in ("obs", "next_obs")}
