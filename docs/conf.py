"""How `make docs` turns the README, docs/ and the tutorials into a site. It needs no network."""

import re
import shutil
from pathlib import Path

from sphinx.util import logging

ROOT = Path(__file__).resolve().parent.parent
log = logging.getLogger(__name__)

project = "rlblocks"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

# The source is the repository itself, so that a link works alike there and on the site.
root_doc = "README"
PAGES = [ROOT / "README.md", *ROOT.glob("CHANGELOG.md")]
PAGES += [*ROOT.glob("docs/*.md"), *ROOT.glob("tutorials/**/*.md")]
SCRIPTS = [
    (page.parent / link).resolve()
    for page in PAGES
    for link in re.findall(r"\]\(([\w./]+\.py)\)", page.read_text(encoding="utf-8"))
]
include_patterns = [path.relative_to(ROOT).as_posix() for path in PAGES + SCRIPTS]
include_patterns += ["docs/reference/*.rst"]
exclude_patterns = [".*", "build", "results"]  # not even searched
source_suffix = {".md": "markdown", ".py": "markdown", ".rst": "restructuredtext"}
myst_heading_anchors = 4
smartquotes = False

default_role = "literal"
autodoc_default_options = {"members": True, "undoc-members": True, "member-order": "bysource"}
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
autodoc_typehints = "none"
# Importing these would take longer than the rest of the build.
autodoc_mock_imports = ["minari", "ray", "stable_baselines3", "tensordict", "tianshou", "torchrl"]
napoleon_custom_sections = [("Attributes", "params_style")]
add_module_names = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = project
html_copy_source = html_show_copyright = False


def complete_page(app, name, source):
    """The README's table of pages is the navigation, and a script that is linked becomes a page."""
    folder = (ROOT / name).parent
    # A link to a folder works in the repository. The site has no folders, and shows its text.
    text = source[0] = re.sub(
        r"\[([^\]]+)\]\(([\w./]+)\)",
        lambda link: link[1] if (folder / link[2]).is_dir() else link[0],
        source[0],
    )
    if name == root_doc:
        for group in text.partition("\n## The manual\n")[2].split("\n| **")[1:]:
            pages = re.findall(r"^\| \[(.+?)\]\((.+?)\)", group, re.MULTILINE)
            entries = "".join(f"{title} <{path}>\n" for title, path in pages)
            caption = group.partition("*")[0]
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}```\n"
    elif ROOT / f"{name}.py" in SCRIPTS:
        source[0] = f"---\norphan: true\n---\n# `{name}.py`\n\n````python\n{text}````\n"


def skip_settings(app, what, name, value, skip, options):
    """A class's docstring describes its settings and constants, which have none of their own."""
    has_code = callable(value) or isinstance(value, property)
    return True if what == "class" and not has_code else None


def require_docstring(app, what, name, value, options, lines):
    if not any(lines):
        log.warning(f"the public name {name} has no docstring")
    elif what == "property":  # napoleon would take what precedes the first line's colon for a type
        lines[:0] = ["..", ""]


def require_every_public_name(app, env):
    described = set(env.get_domain("py").objects)
    described |= {name.rpartition(".")[2] for name in described}  # indexes have no public module
    for line in (ROOT / "tests/public_names.txt").read_text().splitlines():
        name = re.match(r"[a-z0-9_.]*\w*", line)[0]  # a class comes with all its members
        # The learning helpers that the package also exports are described once.
        if name not in described and name.replace(".", ".learning.", 1) not in described:
            log.warning(f"the public name {name} is missing from docs/reference/")


def add_front_page(app, error):
    if error is None:
        shutil.copy(app.outdir / "README.html", app.outdir / "index.html")


def setup(app):
    app.connect("source-read", complete_page)
    app.connect("autodoc-skip-member", skip_settings)
    app.connect("autodoc-process-docstring", require_docstring, priority=400)
    app.connect("env-check-consistency", require_every_public_name)
    app.connect("build-finished", add_front_page)
