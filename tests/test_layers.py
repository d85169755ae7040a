"""Who may import whom, read from the source: imports inside functions count too."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import spatial_vap

PACKAGE = Path(spatial_vap.__file__).parent
MAY_IMPORT = {
    "core": {"core"},
    "vap": {"vap", "core"},
    "spatial": {"spatial", "core"},
    "room": {"room", "core", "vap", "spatial"},
    "views": {"views", "core", "vap", "spatial", "room"},
    "cli": {"cli", "views", "core", "vap", "spatial", "room"},
}


def our_imports(source, package):
    """The line and the dotted parts, below `spatial_vap`, of each name of ours that `source` imports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            continue
        yield from ((node.lineno, name.split(".")[1:]) for name in names if name.startswith("spatial_vap."))


def imports_of(layer):
    paths = sorted((PACKAGE / layer).rglob("*.py"))
    assert paths
    for path in paths:
        package = ".".join(path.relative_to(PACKAGE.parent).parent.parts)
        for line, parts in our_imports(path.read_text(encoding="utf-8"), package):
            yield f"{path.relative_to(PACKAGE)}:{line} imports {'.'.join(parts)}", parts


def test_every_form_of_import_is_seen():
    source = "import numpy, spatial_vap.room.calls\nfrom . import mel\ndef late():\n    from ..spatial.foa import turn"
    assert list(our_imports(source, "spatial_vap.vap")) == [
        (1, ["room", "calls"]),
        (2, ["vap", "mel"]),
        (4, ["spatial", "foa", "turn"]),
    ]


def test_every_folder_of_code_has_a_layer():
    assert {path.parent.name for path in PACKAGE.glob("*/*.py")} == set(MAY_IMPORT)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_what_lies_below_it(layer):
    allowed = MAY_IMPORT[layer]
    homes = {name: home.partition(".")[0] for name, home in spatial_vap._HOMES.items()}
    assert [place for place, parts in imports_of(layer) if homes.get(parts[0], parts[0]) not in allowed] == []


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_no_module_imports_the_private_names_of_another(layer):
    assert [place for place, parts in imports_of(layer) if parts[-1].startswith("_")] == []
