"""Imports run one way, the core stands alone, and the public names stay as they are."""

import ast
import graphlib
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import rlblocks
from rlblocks.indexes.groups import Groups
from rlblocks.indexes.keyed import Keyed
from rlblocks.indexes.ranked import Ranked
from rlblocks.indexes.recent import Subset
from rlblocks.indexes.tally import Tally
from rlblocks.indexes.weighted import Weighted

PACKAGE = Path(rlblocks.__file__).parent
RECORDED = Path(__file__).with_name("public_names.txt")

# A part may import those before it. The longest name that fits a module is its part.
ORDER = """extras checks claims forks batch declarations storage kernels state indexes view time
    blocks joins composition listeners plans replay held summary checkpoint table epochs writers
    buffer old_pickles presets learning prefetch routing mix plots testing distributed adapters
    experiments"""
PUBLIC_MODULES = """rlblocks rlblocks.presets rlblocks.testing rlblocks.plots rlblocks.experiments
    rlblocks.distributed rlblocks.adapters.gymnasium rlblocks.adapters.sb3 rlblocks.adapters.torchrl
    rlblocks.adapters.tianshou rlblocks.adapters.offline rlblocks.adapters.dataset
    rlblocks.writers"""

ATTRIBUTES = {"Batch": "fields ids weights", "Rows": "column count mask"}
ATTRIBUTES |= {"Window": "after before names", "Groups": "counts values"}

# Only a buffer makes these.
INTERNAL = re.compile(r"rlblocks\.(Rows|TableView|Window)\(")


def rank(module):
    parts = ORDER.split()
    fitting = [part for part in parts if f"{module}.".startswith(f"rlblocks.{part}.")]
    # What is exported from the top is built from everything up to the mix.
    return parts.index(max(fitting, key=len, default="mix"))


def imports_of(path):
    """Every name that a file imports from the package, under TYPE_CHECKING and in functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name for name in names if name.startswith("rlblocks"))


FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
IMPORTS = {module: list(imports_of(path)) for module, path in FILES.items()}


def test_imports_run_one_way():
    imports = [(module, name) for module, names in IMPORTS.items() for name in names]
    assert len(imports) > 100
    assert [(module, name) for module, name in imports if rank(name) > rank(module)] == []


def circle_in(imports):
    graph = {
        module: {name if name in imports else name.rpartition(".")[0] for name in names} - {module}
        for module, names in imports.items()
    }
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_no_modules_import_one_another_in_a_circle():
    assert circle_in(IMPORTS) is None
    assert circle_in(IMPORTS | {"rlblocks.state.state": ["rlblocks.view.TableView"]})


def test_built_in_blocks_use_only_public_names():
    blocks = [module for module in FILES if module.startswith("rlblocks.blocks.")]
    assert len(blocks) >= 8
    for module in blocks:
        for name in IMPORTS[module]:
            home, _, last = name.rpartition(".")
            assert home == "rlblocks.checks" or last in rlblocks.__all__, f"{module}: {name}"
        for node in ast.walk(ast.parse(FILES[module].read_text())):
            if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
                assert ast.unparse(node.value) in ("self", "sampler"), ast.unparse(node)


CORE_ONLY = """
import sys
extras = "triton gymnasium minigrid matplotlib ray stable_baselines3 torchrl tianshou minari "
extras += "rlblocks.kernels.native_kernels._compiled"
sys.modules.update(dict.fromkeys(extras.split()))  # importing any of them now fails
import rlblocks
for name in set(rlblocks.presets.__all__) - {"hindsight"}:
    buffer = getattr(rlblocks.presets, name)(20, *[2] * ("slices" in name))
    for k in range(9):
        buffer.add(dict(obs=k, reward=k, task=k % 2, terminated=k == 8, truncated=False))
    assert len(buffer.sample(3)) == 3 and "torch back end" in buffer.describe()
print(*sorted({name.split(".")[1] for name in sys.modules if name.startswith("rlblocks.")}))
rlblocks.Buffer(4, backend="native")
"""


def test_the_core_needs_no_extra_and_no_compiler():
    command = [sys.executable, "-c", CORE_ONLY]
    result = subprocess.run(command, capture_output=True, text=True, cwd=PACKAGE.parent)
    loaded = set(result.stdout.split())
    assert "buffer" in loaded, result.stderr
    assert not loaded & {"experiments", "adapters", "distributed", "testing", "plots"}
    assert "ImportError" in result.stderr and "C++17 compiler" in result.stderr


def arguments(function):
    """The signature without annotations, which are no part of the promise."""
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return re.sub(r"<[^>]*>|NOTHING", "...", text)


def members(full, kind):
    for member, part in sorted(vars(kind).items()):
        if inspect.isfunction(part) and (member == "__call__" or member[0] != "_"):
            yield f"{full}.{member}{arguments(part)}"
        elif isinstance(part, property) and member[0] != "_":
            yield f"{full}.{member}"
    yield from (f"{full}.{member}" for member in ATTRIBUTES.get(kind.__name__, "").split())


def public_names():
    for module in map(importlib.import_module, PUBLIC_MODULES.split()):
        for name in sorted(module.__all__):
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            is_error = inspect.isclass(value) and issubclass(value, Exception)
            yield full + (arguments(value) if callable(value) and not is_error else "")
            yield from members(full, value) if inspect.isclass(value) else ()
    for index in (Groups, Keyed, Ranked, Subset, Tally, Weighted):  # what a table's indexes return
        yield from members(index.__name__, index)


def test_the_recorded_attributes_exist():
    found = {}

    def assigner(rows, table):
        found["Rows"], found["Groups"] = rows, table.groups("task")
        return rows.random()

    def reader(window):
        found["Window"] = window
        return {}

    reader.before = reader.after = 0
    buffer = rlblocks.Buffer(4, priorities={"p": assigner}, readers=[reader])
    buffer.add({"task": 1})
    found["Batch"] = buffer.sample(1)
    assert all(hasattr(found[kind], n) for kind, names in ATTRIBUTES.items() for n in names.split())


def promises():
    return [line for line in public_names() if not INTERNAL.match(line)]


def test_public_names_and_signatures_are_as_recorded():
    """A line may be added, or gain an optional argument. Any other change breaks a promise."""
    assert promises() == RECORDED.read_text().splitlines()


if __name__ == "__main__":
    RECORDED.write_text("".join(f"{line}\n" for line in promises()))
