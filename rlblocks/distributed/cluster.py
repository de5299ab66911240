"""Starting or joining Ray, and waiting for its answers."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

from rlblocks.extras import import_extra

ray = import_extra("ray", "ray")


def connect(address: str | None = None, **options: Any) -> None:
    """Joins the cluster at `address`, or else at `RAY_ADDRESS`, or else starts one on loopback.

    `options` go to `ray.init`. If this process is connected already it stays so, and an `address`
    of another cluster raises `ValueError`.
    """
    if ray.is_initialized():
        current = ray.get_runtime_context().gcs_address
        if address not in (None, "auto", current, _joined.get(current)):
            raise ValueError(f"cannot join {address}: this process is connected to {current}")
        return
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    if address == "local":
        with only_this_machine():
            ray.init(address, **{"include_dashboard": False} | options)
    else:
        ray.init(address, **options)
    _joined[ray.get_runtime_context().gcs_address] = address


_joined: dict[str, str] = {}  # what the user called a cluster, which Ray may spell otherwise


@contextlib.contextmanager
def only_this_machine() -> Iterator[None]:
    """Ray nodes started within use loopback, and contact no other host.

    A head node's API server asks cloud metadata services where it runs, even with the dashboard
    and usage statistics off. Ray has no setting for that, so the server is not started.
    """
    from ray._private import node, ray_constants

    settings = {"RAY_USAGE_STATS_ENABLED": "0", ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
    with (
        mock.patch.dict(os.environ, settings),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(node.Node, "start_api_server", _no_api_server),
    ):
        yield


def _no_api_server(node: Any, **options: Any) -> None:
    node._webui_url = None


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

    def answers(self, calls: Mapping[int, Any]) -> dict[int, Any]:
        """The results by shard, without those of shards that are down.

        Of several errors the first is raised, once every shard has ended its call.
        """
        results, errors = {}, []
        for index, call in calls.items():
            try:
                results[index] = self.answer(call, f"shard {index}")
            except ray.exceptions.RayActorError:
                pass
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return results
