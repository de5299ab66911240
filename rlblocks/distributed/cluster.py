"""Starting or joining Ray, and waiting for its answers."""

import contextlib
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

from rlblocks.extras import import_extra

ray = import_extra("ray", "ray")

DEATHS = (
    ray.exceptions.RayActorError,
    ray.exceptions.OutOfMemoryError,  # Ray's memory monitor killed it
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.ObjectLostError,  # a large answer was still on its node when that went
)
"""What a call raises if its actor died."""


def connect(address: str | None = None, **options: Any) -> None:
    """Joins the cluster at `address`, or else at `RAY_ADDRESS`, or else starts one on loopback.

    `options` go to `ray.init`. If this process is connected already, it stays so. Raises
    `ValueError` for the `address` of another cluster then, and for a dashboard on a local start.
    """
    if ray.is_initialized():
        current = ray.get_runtime_context().gcs_address
        if address not in (None, "auto", current, _joined.get(current)):
            raise ValueError(f"cannot join {address}: this process is connected to {current}")
        return
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    if address == "local":
        _start_locally(options)
    else:
        ray.init(address, **options)
    _joined[ray.get_runtime_context().gcs_address] = address


_joined: dict[str, str] = {}  # what the user called a cluster, which Ray may spell otherwise


def _start_locally(options: dict[str, Any]) -> None:
    asked = [
        name
        for name in ("include_dashboard", "dashboard_host", "dashboard_port")
        if options.pop(name, None)
    ]
    if asked:
        raise ValueError(
            f"a local start takes no {asked[0]}, as Ray's dashboard contacts other hosts; "
            "to have one, call ray.init(include_dashboard=True) yourself first"
        )
    # Given no token, Ray would write one into the home folder for good.
    given = os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH")
    if not (given or os.path.exists(os.path.expanduser("~/.ray/auth_token"))):
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    with only_this_machine():
        ray.init("local", include_dashboard=False, **options)


# What no setting of Ray's ensures. Ray reads the first from the environment only when it is
# imported, and otherwise listens on the address from which it would reach the internet. The API
# server asks cloud metadata services where it runs, even with the dashboard and usage reports off.
_OVERRIDES: dict[str, Any] = {
    "ray._private.ray_constants.ENABLE_RAY_CLUSTER": False,
    "ray._private.node.Node.start_api_server": lambda node, *_, **__: setattr(
        node, "_webui_url", None
    ),
}
_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextlib.contextmanager
def only_this_machine() -> Iterator[None]:
    """Ray nodes started within use loopback, and contact no other host.

    Raises `RuntimeError`, before anything starts, under a Ray that lacks a part to override.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, _SETTINGS))
        for name, replacement in _OVERRIDES.items():
            try:
                stack.enter_context(mock.patch(name, replacement))
            except (AttributeError, ImportError) as error:
                raise RuntimeError(
                    f"cannot keep Ray {ray.__version__} on this machine, as it has no {name}; "
                    "call ray.init() yourself first, or install ray 2.61"
                ) from error
        yield


class Deadline:
    """One time limit for all the waits of a call."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self._end = seconds, time.monotonic() + seconds

    def left(self) -> float:
        return max(self._end - time.monotonic(), 0.0)

    def missed(self, awaited: str) -> TimeoutError:
        return TimeoutError(f"waited {self.seconds:g} s for {awaited}")

    def pause(self, awaited: str) -> None:
        """Sleeps before another try, or raises `TimeoutError`."""
        if not self.left():
            raise self.missed(awaited)
        time.sleep(min(self.left(), 0.05))

    def answer(self, call: Any, who: str) -> Any:
        """The result of a call, or its error as it was raised."""
        try:
            # A call that was let through at the last moment still gets its round trip.
            return ray.get(call, timeout=max(self.left(), 5.0))
        except ray.exceptions.GetTimeoutError:
            raise self.missed(f"{who} to answer; it may yet carry out the call") from None
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error

    def ask_coordinator(self, submit: Callable[[], Any]) -> Any:
        """As `answer`, but submits the call again until the coordinator is back from a death."""
        while True:
            try:
                return self.answer(submit(), "the coordinator")
            except DEATHS:
                self.pause("the coordinator to return")

    def answers(self, calls: Mapping[int, Any]) -> dict[int, Any]:
        """The results by shard, without those of shards that are down.

        Of several errors the first is raised, once every shard has ended its call.
        """
        results, errors = {}, []
        for index, call in calls.items():
            try:
                results[index] = self.answer(call, f"shard {index}")
            except DEATHS:
                pass
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return results
