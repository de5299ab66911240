"""Imports run one way, the core stands alone, and the public names stay as they are."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import rlblocks

PACKAGE = Path(rlblocks.__file__).parent
RECORDED = Path(__file__).with_name("public_names.txt")

# A part may import those before it. The longest name that fits a module is its part.
ORDER = """extras checks memory free_memory batch kernels table indexes time.fields time.window
    blocks time composition summary checkpoint writers buffer bare_table presets learning prefetch
    routing mix plots testing distributed adapters experiments"""
PUBLIC_MODULES = """rlblocks rlblocks.presets rlblocks.testing rlblocks.plots rlblocks.experiments
    rlblocks.distributed rlblocks.adapters.gymnasium rlblocks.adapters.sb3 rlblocks.adapters.torchrl
    rlblocks.adapters.tianshou rlblocks.adapters.offline rlblocks.adapters.dataset
    rlblocks.writers"""

# How built-in blocks and the buffer talk to each other. No promise.
INTERNAL = re.compile(
    r"rlblocks\.((Rows|TableView)\(|Rows\.(select|tensor)|(NStep|FrameStack|DiscountedReturn)\."
    r"|\w+\.(needs_newest|needs_order|slicing|repeats_highest|check_fields))"
)


def rank(module):
    parts = ORDER.split()
    fitting = [part for part in parts if f"{module}.".startswith(f"rlblocks.{part}.")]
    # What is exported from the top is built from everything up to the mix.
    return parts.index(max(fitting, key=len, default="mix"))


def imported_at_run_time(node):
    if isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported_at_run_time(child)


def test_imports_run_one_way():
    imports = [
        (".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts), name)
        for path in PACKAGE.rglob("*.py")
        for name in imported_at_run_time(ast.parse(path.read_text()))
        if name.startswith("rlblocks")
    ]
    assert len(imports) > 100
    assert [(module, name) for module, name in imports if rank(name) > rank(module)] == []


CORE_ONLY = """
import sys
extras = "numba triton gymnasium minigrid matplotlib ray stable_baselines3 torchrl tianshou minari"
sys.modules.update(dict.fromkeys(extras.split()))  # importing any of them now fails
import rlblocks
for name in rlblocks.presets.__all__:
    buffer = getattr(rlblocks.presets, name)(20, *[2] * ("slices" in name))
    for k in range(9):
        buffer.add(dict(obs=k, reward=k, task=k % 2, terminated=k == 8, truncated=False))
    assert len(buffer.sample(3)) == 3 and "torch back end" in buffer.describe()
print(*sorted({name.split(".")[1] for name in sys.modules if name.startswith("rlblocks.")}))
rlblocks.Buffer(4, backend="numba")
"""


def test_the_core_needs_no_extra_and_names_the_one_that_is_missing():
    command = [sys.executable, "-c", CORE_ONLY]
    result = subprocess.run(command, capture_output=True, text=True, cwd=PACKAGE.parent)
    loaded = set(result.stdout.split())
    assert "buffer" in loaded, result.stderr
    assert not loaded & {"experiments", "adapters", "distributed", "testing", "plots"}
    assert "ImportError" in result.stderr and "the extra 'fast'" in result.stderr


def arguments(function):
    """The signature without annotations, which are no part of the promise."""
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return re.sub(r"<[^>]*>|NOTHING", "...", text)


def public_names():
    for module in map(importlib.import_module, PUBLIC_MODULES.split()):
        for name in sorted(module.__all__):
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            is_error = inspect.isclass(value) and issubclass(value, Exception)
            yield full + (arguments(value) if callable(value) and not is_error else "")
            for member, part in sorted(vars(value).items()) if inspect.isclass(value) else ():
                if inspect.isfunction(part) and (member == "__call__" or member[0] != "_"):
                    yield f"{full}.{member}{arguments(part)}"
                elif isinstance(part, property) and member[0] != "_":
                    yield f"{full}.{member}"


def promises():
    return [line for line in public_names() if not INTERNAL.match(line)]


def test_public_names_and_signatures_are_as_recorded():
    """A line may be added, or gain an optional argument. Any other change breaks a promise."""
    assert promises() == RECORDED.read_text().splitlines()


if __name__ == "__main__":
    RECORDED.write_text("".join(f"{line}\n" for line in promises()))
