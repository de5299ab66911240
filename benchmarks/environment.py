"""Keeps the peers in a virtual environment of their own, so that they never touch the user's."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
HOME = ROOT / ".venv-peers"
PYTHON = HOME / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
_RECORD = HOME / "installed.json"  # requirement -> why it failed, or "" if it did not

# TorchRL's C++ tree loads only with the torch that it was built against.
_SHARED = ["torch==2.14.1", "numpy", "attrs"]
_FOR_FRAMES = "lz4 gymnasium ale-py==0.12.1 opencv-python-headless"


class Peer(NamedTuple):
    title: str
    package: str
    version: str

    @property
    def requirement(self) -> str:
        return f"{self.package}=={self.version}"


PEERS = {  # by module of `benchmarks.contenders`
    "torchrl": Peer("TorchRL", "torchrl", "0.15.0"),
    "tianshou": Peer("Tianshou", "tianshou", "2.1.0"),
    "cpprb": Peer("cpprb", "cpprb", "11.0.0"),
    "sb3": Peer("SB3", "stable-baselines3", "2.9.2"),
    "flashbax": Peer("Flashbax", "flashbax", "0.1.3"),
}


def is_active() -> bool:
    return Path(sys.prefix).resolve() == HOME.resolve()


def set_up(peers: list[str]) -> str:
    """Installs what is missing. Returns why the environment is unusable, or "" if it is usable."""
    if not PYTHON.exists():
        try:
            venv.create(HOME, with_pip=True, symlinks=os.name != "nt")
        except (OSError, subprocess.CalledProcessError) as error:
            return f"could not create {HOME.name}: {error}"
    if failure := _install(" ".join(_SHARED)):
        return failure
    for name in peers:
        _install(PEERS[name].requirement)
    _install(_FOR_FRAMES)
    return ""


def install_failure(peer: str) -> str:
    """Why the last attempt to install this peer failed, or "" if it did not."""
    return _record().get(PEERS[peer].requirement, "")


def _install(requirements: str) -> str:
    if _record().get(requirements) == "":
        return ""
    print(f"Installing {requirements} into {HOME.name}", file=sys.stderr)
    # Naming the shared packages again stops a peer from replacing them.
    command = [str(PYTHON), "-m", "pip", "install", "--quiet", *_SHARED, *requirements.split()]
    pip = subprocess.run(command, capture_output=True, text=True)
    failure = ""
    if pip.returncode:
        lines = pip.stderr.strip().splitlines() or [f"exit status {pip.returncode}"]
        cause = next((line for line in lines if line.lower().startswith("error")), lines[-1])
        failure = f"pip could not install {requirements}: {cause}"
    _RECORD.write_text(json.dumps(_record() | {requirements: failure}, indent=1))
    return failure


def _record() -> dict[str, str]:
    return json.loads(_RECORD.read_text()) if _RECORD.exists() else {}
