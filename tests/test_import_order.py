"""The package's imports point down the list in docs/internals.md."""

import ast
from pathlib import Path

import pytest

import ddpm_fast

PACKAGE = Path(ddpm_fast.__file__).parent
LAYERS = [
    ("ops", "losses", "schedules", "elbo", "sampling"),
    ("integrations",),
    ("graphs",),
    ("engine", "layers"),
    ("backends",),
    ("tables",),
    ("reports", "checks", "isolation", "_torch", "_torch_fallback", "_native"),
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def iter_imports(*names):
    for file in PACKAGE.rglob("*.py"):
        if file.relative_to(PACKAGE).parts[0].removesuffix(".py") in names:
            for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
                if isinstance(node, (ast.Import, ast.ImportFrom)):
                    prefix = [node.module] if isinstance(node, ast.ImportFrom) else []
                    yield from ((file.name, ".".join([*prefix, alias.name]).split(".")) for alias in node.names)


@pytest.mark.parametrize("depth", range(len(LAYERS)))
def test_no_layer_imports_one_above_it(depth):
    found = list(iter_imports(*LAYERS[depth]))
    assert found and not [
        (file, path) for file, path in found if path[0] == "ddpm_fast" and DEPTH.get(path[1], -1) < depth
    ]


def test_the_reference_shares_no_code():
    assert {path[1] for _, path in iter_imports("reference") if path[0] == "ddpm_fast"} == {"reference"}


def test_private_torch_modules_are_imported_in_one_file():
    everywhere = iter_imports(*DEPTH, "cli", "bench")
    private = {file for file, path in everywhere if path[0] == "torch" and any(part[0] == "_" for part in path)}
    assert private == {"_torch.py"}
