"""Argument checks that the learning helpers share."""


def check_fraction(name: str, value: float) -> None:
    """Raises ValueError unless `value` is from 0 to 1."""
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {value!r}")
