"""What a new installation gets: the wheel, its dependencies, a quick start, and no need for a network or for Linux."""

import ast
import json
import os
import re
import socket
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
from conftest import TINY_VAP
from hatchling.builders.wheel import WheelBuilder
from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.tags import compatible_tags, cpython_tags, mac_platforms
from packaging.utils import canonicalize_name, parse_wheel_filename
from test_qa import save_af3

import spatial_vap
from spatial_vap.cli import main
from spatial_vap.spatial.bases import assemble
from spatial_vap.spatial.qa_settings import Design

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
MODULES = {path: ast.parse(path.read_text("utf-8")) for path in sorted((ROOT / "spatial_vap").rglob("*.py"))}


# The wheel


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The wheel, built and unpacked outside the checkout."""
    folder = tmp_path_factory.mktemp("site")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path_factory.mktemp("dist")), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


def run_installed(site, folder, script, *arguments):
    """What `script` prints last, as JSON, when it runs in `folder` on the wheel's copy of the package."""
    first = f"import json, sys, spatial_vap\nassert spatial_vap.__file__.startswith({str(site)!r})\n"
    command, environment = [sys.executable, "-c", first + script, *arguments], os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_the_wheel_holds_every_file_of_the_package(site):
    def files(root):
        found = (path.relative_to(root) for path in (root / "spatial_vap").rglob("*") if path.is_file())
        return {path.as_posix() for path in found if not any(part.startswith((".", "__pyc")) for part in path.parts)}

    assert files(site) == files(ROOT) > {"spatial_vap/views/timeline.js", "spatial_vap/data/presets/vap/sample.yaml"}
    assert "spatial-vap = spatial_vap.cli:program" in next(site.glob("*.dist-info/entry_points.txt")).read_text()


MAIN_JOB = """
sys.modules.update(dict.fromkeys(["nbdev", "fastcore", "execnb", "papermill", "jupyterlab"]))
from spatial_vap import *
exec(sys.argv[1])
from spatial_vap.cli import main
sys.exit(main(sys.argv[2:]))
"""


def test_the_wheel_imports_every_documented_name_and_trains_without_the_notebook_tools(site, calls, tmp_path):
    manual = "\n".join(path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    imports = re.findall(r"^from spatial_vap[\w.]* import (?:\([^)]*\)|.*)", manual, re.MULTILINE)
    assert len(imports) > 10
    arguments = ["vap", "train", "--json", "--frontend", "mel", "--corpus", str(calls), "--accelerator", "cpu"]
    arguments += [f"--set={key}={json.dumps(value)}" for key, value in TINY_VAP.items()]
    run = run_installed(site, tmp_path, MAIN_JOB, "\n".join(imports), *arguments)
    assert run["metrics"]["test/loss"] > 0 and (tmp_path / run["path"] / "checkpoints/best.ckpt").is_file()


# A quick start


EVERY_HELP = """
import contextlib, io, re
before = set(sys.modules)
from spatial_vap.cli import main

def helps(*words):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*words, "--help"])
    assert text.getvalue().startswith(" ".join(["usage: spatial-vap", *words]))
    yield " ".join(words)
    for word in re.findall(r"^    ([a-z-]+)", text.getvalue(), re.MULTILINE):
        yield from helps(*words, word)

commands = list(helps())
print(json.dumps([commands, [name.partition(".")[0] for name in set(sys.modules) - before]]))
"""


def test_help_imports_no_library_but_tqdm(site, tmp_path):
    commands, imported = run_installed(site, tmp_path, EVERY_HELP)
    assert {"", "vap", "vap train", "qa", "qa score", "download"} < set(commands)
    assert set(imported) - sys.stdlib_module_names <= {"spatial_vap", "tqdm"}


def test_scoring_imports_no_torch(site, tmp_path):
    script = "from spatial_vap.cli import main\nassert main(sys.argv[1:]) == 0\nprint(json.dumps(list(sys.modules)))"
    arguments = ["--predictions-jsonl", str(ROOT / "tests/golden/scorer_cases.jsonl"), "--output-json", "scores.json"]
    imported = run_installed(site, tmp_path, script, "qa", "score", *arguments, "--md-output", "scores.md")
    assert (tmp_path / "scores.md").is_file() and not {"torch", "transformers", "lightning_fabric"} & set(imported)


# Dependencies


NOT_IMPORTED = {
    "jupyterlab": "runs the widgets",
    "papermill": "runs the experiments",
    "nbdev": "exports and tests the notebooks",
    "execnb": "is capped for nbdev",
    "onnxscript": "is what torch.onnx exports with",
    "silero-vad": "holds the voice detector's weights",
    "tensorboard": "is what Lightning logs with",
    "wandb": "is loaded only on request",
}


def imported_by(trees):
    names = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names.add(node.module)
    return {name.partition(".")[0] for name in names}


def test_the_dependencies_are_what_the_package_and_the_notebooks_import():
    notebooks = [
        json.loads(path.read_text("utf-8")) for path in [*ROOT.glob("nbs/*.ipynb"), *ROOT.glob("nbs/*/*.ipynb")]
    ]
    cells = [
        ast.parse("".join(cell["source"]))
        for each in notebooks
        for cell in each["cells"]
        if cell["cell_type"] == "code"
    ]
    only_benchmarks = {"maai", "browser"}
    libraries = imported_by([*MODULES.values(), *cells]) - sys.stdlib_module_names - {"spatial_vap", *only_benchmarks}
    providers, project = packages_distributions(), PROJECT["project"]
    needed = {canonicalize_name(providers.get(name, [name])[0]) for name in libraries}
    declared = [*project["dependencies"], *project["optional-dependencies"]["wandb"]]
    assert {canonicalize_name(Requirement(line).name) for line in declared} == needed | set(NOT_IMPORTED)


PLATFORMS = {
    ("linux", "x86_64"): ["manylinux1_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(5, 29))],
    ("darwin", "arm64"): list(mac_platforms((14, 0), "arm64")),
}


@pytest.fixture(scope="module")
def locked():
    return tomllib.loads((ROOT / "uv.lock").read_text("utf-8"))["package"]


@pytest.mark.parametrize("minor", [11, 12, 13])
@pytest.mark.parametrize(("system", "machine"), PLATFORMS)
def test_the_lock_has_a_wheel_for_every_package(locked, system, machine, minor):
    platforms = [*PLATFORMS[system, machine], *(f"manylinux{year}_{machine}" for year in (2010, 2014))]
    fitting = {*cpython_tags((3, minor), [f"cp3{minor}"], platforms), *compatible_tags((3, minor), None, platforms)}
    environment = {"sys_platform": system, "platform_machine": machine, "python_full_version": f"3.{minor}.9"}
    ours = next(package for package in locked if package["name"] == "spatial-vap")
    wanted = [*ours["dependencies"], *ours["dev-dependencies"]["dev"], *ours["optional-dependencies"]["wandb"]]
    seen, lacking = [], set()
    while wanted:
        if (need := wanted.pop()) in seen or ("marker" in need and not Marker(need["marker"]).evaluate(environment)):
            continue
        seen.append(need)
        (package,) = (
            each for each in locked if each["name"] == need["name"] and need.get("version") in (None, each["version"])
        )
        wanted += package.get("dependencies", [])
        wanted += [more for extra in need.get("extra", []) for more in package["optional-dependencies"][extra]]
        if not any(
            parse_wheel_filename(wheel["url"].rpartition("/")[2])[3] & fitting for wheel in package.get("wheels", [])
        ):
            lacking.add(package["name"])
    assert "torch" in {need["name"] for need in seen} and not lacking


def test_nothing_calls_what_macos_lacks():
    linux_only = re.compile(
        r"\bos\.(sched_\w+|posix_f\w+|memfd_create|eventfd|fdatasync|pipe2|copy_file_range|splice|\w+xattr|O_TMPFILE|O_DIRECT|fork)\b"
        r"|\b(MAP_POPULATE|MADV_HUGEPAGE|epoll|prlimit|prctl|mallopt|malloc_trim|libc\.so)\b|'/(proc|sys|dev/shm)\b|'fork(server)?'"
    )
    assert linux_only.search("len(os.sched_getaffinity(0))") and linux_only.search("open('/proc/meminfo')")
    assert {
        path.name: found[0] for path, tree in MODULES.items() if (found := linux_only.search(ast.unparse(tree)))
    } == {}


# No network


@pytest.fixture
def unplug(monkeypatch):
    """A function after whose call no name is looked up and no socket connects. It returns the list of attempts."""

    def unplug():
        def refuse(*arguments, **_):
            attempts.append(arguments)
            pytest.fail(f"Reached for the network: {arguments}")  # not an Exception, so nothing retries

        attempts = []
        for owner, name in [(socket, "getaddrinfo"), (socket.socket, "connect"), (socket.socket, "connect_ex")]:
            monkeypatch.setattr(owner, name, refuse)
        huggingface_hub.close_session()  # or a connection that is still open would be used again
        return attempts

    return unplug


SPEECH = np.random.default_rng(0).uniform(-0.5, 0.5, (16_000, 2))


def test_turn_taking_works_offline(unplug, train_tiny, tmp_path):
    assert main(["download", "mimi"]) == 0
    attempts = unplug()
    assert main(["download", "mimi"]) == 0
    mimi = spatial_vap.build_frontend("mimi")
    assert mimi(next(mimi.parameters()).new_tensor(SPEECH.T[:1, :3840])).shape == (1, 6, 512)
    listener = spatial_vap.Listener(spatial_vap.load_vap(train_tiny()), 16_000, spatial_vap.Thresholds(), channels=2)
    assert len(listener.push(SPEECH).may_speak) == 25 and not attempts


@pytest.mark.parametrize("base", ["small", "ours/af3"])
def test_a_downloaded_base_loads_offline(unplug, base, tmp_path, monkeypatch):
    assert main(["download", "small"]) == 0
    if base != "small":  # a tiny model, laid out as the hub's client keeps what it downloads
        repository = tmp_path / "models--ours--af3"
        save_af3(repository / "snapshots" / ("0" * 40), seed=0)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("0" * 40)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    attempts = unplug()
    encoder = spatial_vap.SpatialEncoder(spatial_vap.encoder_settings().encoder.completed(heads=False))
    model, processor = assemble(Design(base=base), encoder, bf16=False)
    assert model.get_input_embeddings().weight.std() > 0 and processor.tokenizer.tokenize("Where?") == ["Where", "?"]
    assert not attempts
