"""What is shipped, what is public, and which way imports run."""

import ast
import inspect
import shutil
import sys
import zipfile

import pytest
from support import ROOT, python, run

import clopt
import clopt.mpi
import clopt.tinygrad
import clopt.torch

STEP = """
import numpy as np, clopt
clopt.AdamW([p := np.ones(3, np.float32)], 0.1, weight_decay=0.5).step([p.copy()])
assert np.allclose(p, 0.85)
print(clopt.__file__)
"""


@pytest.fixture
def clone(tmp_path):
    """What a fresh checkout has."""
    for name in ("clopt", "kernels"):
        shutil.copytree(
            ROOT / name, tmp_path / "clone" / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "clone")
    return tmp_path / "clone"


def install_and_step(requirement, folder):
    site = folder / "site"
    python(
        "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, requirement
    )
    others = [p for p in sys.path if p and p != str(ROOT)]
    done = python(
        "-W", "error", "-c", STEP, cwd=site, PYTHONPATH=":".join(others), CLOPT_CACHE_DIR=folder
    )
    assert (done.stdout.strip(), done.stderr) == (str(site / "clopt" / "__init__.py"), "")


def test_the_wheel_has_every_file_and_steps_quietly(clone, tmp_path):
    sources = [
        path.relative_to(clone).as_posix() for path in clone.glob("*/**/*") if path.is_file()
    ]
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, clone)  # by way of the sdist
    (wheel,) = tmp_path.glob("*.whl")
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("clopt/")}
    assert shipped == {name if name.startswith("clopt/") else f"clopt/{name}" for name in sources}
    assert "clopt/py.typed" in shipped
    install_and_step(wheel, tmp_path)


def test_it_installs_from_a_git_url(clone, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *command, cwd=clone)
    install_and_step(f"git+{clone.as_uri()}", tmp_path)


def describe(name, value):
    if inspect.ismodule(value):
        return [line for n in value.__all__ for line in describe(f"{name}.{n}", getattr(value, n))]
    if isinstance(value, property) or not callable(value):
        return [name]
    if inspect.isclass(value) and issubclass(value, Exception):
        return [f"{name} < {value.__base__.__name__}"]
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()]
    lines = [name if value is clopt.StepResult else f"{name}{inspect.Signature(bare)}"]
    if inspect.isclass(value):
        own = [
            n
            for n in vars(value)
            if not n.startswith("_") and n not in ("template", "states", "hyperparameters")
        ]
        lines += [line for n in own for line in describe(f"{name}.{n}", getattr(value, n))]
    return lines


def public_interface():
    lines = describe("clopt", clopt) + describe("clopt.mpi", clopt.mpi)
    for module in (clopt.torch, clopt.tinygrad):
        lines += [f"{module.__name__}.{name}" for name in module.__all__]
        lines += describe(f"{module.__name__}.<optimizer>", module.SGD.__base__)
    return lines


def test_the_public_interface_is_pinned():
    """Lines may be added to that file. Changing or removing one breaks someone's program."""
    assert public_interface() == (ROOT / "tests" / "public_interface.txt").read_text().splitlines()


LAYERS = [
    {"_errors", "_dtypes", "_checks", "_files", "_change", "_typed"},
    {"_programs", "schedules"},
    {"_devices"},
    {"_tensors"},
    {"_launch"},
    {"_ops"},
    {"_arrays", "_grads", "_scaler", "_rules"},
    {"_losses", "_params"},
    {"_checkpoint"},
    {"_optim"},
    {"_adapters", "__init__"},
    {"_tinygrad", "_mpi", "_known_answers"},
    {"torch", "tinygrad", "mpi"},
    {"_bench"},
    {"_cli"},
    {"__main__"},
]


def imports():
    """Each import, as the importer's layer and the parts of the name."""
    for path in (ROOT / "clopt").rglob("*.py"):
        own = path.relative_to(ROOT / "clopt").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                yield own, f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")


def test_imports_run_downward():
    height = {name: k for k, layer in enumerate(LAYERS) for name in layer}
    for own, (package, *inner) in imports():
        other = inner[0] if inner else "__init__"
        assert package != "clopt" or other == own or height[other] < height[own], (own, other)


def test_only_the_devices_know_pyopencl():
    """The benchmark and the command use it as any user would."""
    importers = {own for own, (package, *_) in imports() if package == "pyopencl"}
    assert importers == {"_devices", "_bench", "_cli"}
