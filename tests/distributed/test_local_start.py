"""A local start stays on this machine, leaves no token, and says what it will not do."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ray = pytest.importorskip("ray")

from rlblocks.distributed import connect  # noqa: E402

START = """
import json
import ray, psutil  # Ray brings its own
from rlblocks.distributed import connect  # noqa: E402
connect(num_cpus=0)
processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
sockets = [each for process in processes for each in process.net_connections()]
print(json.dumps({
    "commands": [" ".join(process.cmdline()) for process in processes],
    "hosts": [address.ip for each in sockets for address in (each.laddr, each.raddr) if address],
}))
ray.shutdown()
"""


def test_a_local_start(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name[:4] != "RAY_"}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:
        result = subprocess.run(
            [sys.executable, "-c", START],
            env=environment | {"HOME": str(tmp_path), "RAY_TMPDIR": short},
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert result.returncode == 0, result.stderr
    seen = json.loads(result.stdout.splitlines()[-1])
    assert any("gcs_server" in command for command in seen["commands"])
    assert not any("dashboard/dashboard.py" in command for command in seen["commands"])
    assert {host.removeprefix("::ffff:") for host in seen["hosts"]} - {"::1"} == {"127.0.0.1"}
    assert not (tmp_path / ".ray" / "auth_token").exists()


def test_a_dashboard_is_refused(monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    with pytest.raises(ValueError, match=r"call ray.init\(include_dashboard=True\)"):
        connect("local", include_dashboard=True)


@pytest.mark.parametrize(
    "part",
    ["ray._private.node.Node.start_api_server", "ray._private.ray_constants.ENABLE_RAY_CLUSTER"],
)
def test_a_ray_that_cannot_be_kept_on_this_machine_is_not_started(part, monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "the user's own")
    monkeypatch.delattr(part)
    with pytest.raises(RuntimeError, match=r"call ray.init\(\) yourself"):
        connect("local")
    assert os.environ["RAY_AUTH_TOKEN"] == "the user's own"
