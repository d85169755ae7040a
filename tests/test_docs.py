"""The manual is run. Each page's blocks go in order, in a scratch folder that holds the files they mention.

bash splits a shell block into commands, which then run in this process. Everything is shrunk from outside: the presets
are tiny, log-mel features stand in for Mimi and CPC, and a folder of small random models stands in for the hub.
"""

import functools
import io
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import huggingface_hub
import matplotlib.pyplot as plt
import numpy as np
import pytest
import soundfile
import torch
import transformers
import yaml
from papermill import inspect_notebook
from papermill.cli import papermill as papermill_command
from papermill.engines import Engine, papermill_engines
from torch.distributed.run import get_args_parser as torchrun_parser

import spatial_vap
from spatial_vap import cli, load_corpus, vap_settings
from spatial_vap.core import messages, settings
from spatial_vap.core.files import sample_data
from spatial_vap.vap import corpus, cpc
from spatial_vap.vap.annotations import read_annotation
from spatial_vap.vap.exporting import export_release
from spatial_vap.vap.frontends import FRONTENDS
from spatial_vap.vap.mel import Mel
from spatial_vap.vap.model import build_model
from spatial_vap.vap.releases import HUB_REPOSITORY, RELEASES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BASH = shutil.which("bash")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# The commands that are not run, by how they begin. What they start is still parsed, and the files they name must exist.
NOT_RUN = {
    "pip install": "installs from the network",
    "uv sync": "installs from the network",
    "pytest": "is this test",
    ".ci/run": "runs this test",
    "nbdev_test": "is what test_notebooks.py does",
    "nbdev_clean": "rewrites the source; .ci/run runs it",
    "nbdev_export": "rewrites the source; .ci/run runs it",
    "jupyter lab": "never ends; browser.py starts it",
    "papermill nbs/benchmarks/": "is run by test_notebooks.py",
    "srun": "needs a cluster; test_launchers.py fakes one",
    "arecord": "needs a microphone; the samples of a call are piped in its place",
}


# Reading a page

BLOCK = re.compile(
    r"^ *```(?P<language>\w*)\n(?P<fenced>.*?)^ *```$|(?<=\n\n)(?P<indented>(?:    [^\n]*\n)+)", re.S | re.M
)


def blocks(text):
    """Each block's language and code. One that names no language is taken for shell, where anything unknown fails."""
    return [(found["language"] or "sh", found["fenced"] or found["indented"]) for found in BLOCK.finditer(text)]


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def commands(script):
    """The words of each command that bash would start. Its search path is empty, so it starts none."""
    recorders = "".join(
        f'{program}() {{ printf "%s\\0" {program} "$@" "" >&9; }}\n'
        for program in {*RUNNERS, "uv", *(start.split()[0] for start in NOT_RUN)}
    )
    done = subprocess.run(
        [BASH, "-c", f"PATH=/nonexistent\nset -e -o pipefail\nexec 9>&1\n{recorders}{script}"],
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
    )
    assert not (done.returncode or done.stderr), f"This test does not know how to run:\n{script}\n{done.stderr}"
    found = [words.split("\0") for words in done.stdout.split("\0\0") if words]
    return [words[2:] if words[:2] == ["uv", "run"] else words for words in found]


def is_run(words):
    return not " ".join(words).startswith(tuple(NOT_RUN))


# Checking a command without running it


our_parser = functools.cache(cli.build_parser)


def our_flags(parser):
    for action in parser._actions:
        yield from action.option_strings
        for command in action.choices.values() if isinstance(action.choices, dict) else ():
            yield from our_flags(command)


def launched(arguments):
    """The arguments that torchrun gives to our program."""
    options = torchrun_parser().parse_args(arguments)
    assert options.module and options.training_script == "spatial_vap"
    return options.training_script_args


def check(words):
    program, *arguments = words
    for word in words:
        assert not re.match(r"(nbs|tests|\.ci)/", word) or any(ROOT.glob(word.replace("NAME", "*"))), word
    if program == "srun":
        check(arguments)
    elif program == "torchrun":
        our_parser().parse_args(launched(arguments))
    elif program == "spatial-vap":
        our_parser().parse_args(arguments)
    elif program == "papermill" and "NAME" not in arguments[0]:
        options = papermill_command.make_context(program, list(arguments)).params
        names = {name for name, _ in options["parameters"]}.union(*map(yaml.safe_load, options["parameters_yaml"]))
        assert names <= inspect_notebook(str(ROOT / options["notebook_path"])).keys()
    elif program.startswith("nbdev_"):
        assert (Path(sys.executable).parent / program).exists()


# Running a command


class InThisProcess(Engine):
    """Runs a notebook's cells, with the parameters that papermill injected, without starting a kernel."""

    @classmethod
    def execute_managed_notebook(cls, nb_man, kernel_name, **_):
        names = {}
        for cell in nb_man.nb.cells:
            if cell.cell_type == "code":
                exec(cell.source, names)


def run_ours(arguments):
    fewer_scenes = [f"--set={key}={value}" for key, value in settings.flatten(SCENES)]  # this job has no preset
    assert cli.main(arguments + fewer_scenes * (arguments[:2] == ["qa", "simulate"])) == 0


def run_papermill(arguments):
    papermill_engines.register("in_this_process", InThisProcess)
    papermill_command.main([*arguments, "--engine", "in_this_process", "--no-progress-bar"], standalone_mode=False)


RUNNERS = {
    "spatial-vap": run_ours,
    "torchrun": lambda arguments: run_ours(launched(arguments)),  # as one process; test_launchers.py starts several
    "papermill": run_papermill,
    "python": lambda arguments: subprocess.run([sys.executable, *arguments], check=True),
    "mkdir": lambda arguments: subprocess.run(["mkdir", *arguments], check=True),
    "zip": lambda arguments: subprocess.run(["zip", *arguments], check=True),
}


def run_shell(script):
    for words in commands(script):
        check(words)
        if is_run(words):
            recorded = soundfile.read("call.wav", dtype="int16")[0][:, 0].tobytes()
            with mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(recorded)))):
                RUNNERS[words[0]](words[1:])


def run_python(code, names):
    if module := re.match(r"# (\w+\.py)\n", code):
        Path(module[1]).write_text(code)
    exec(code, names)


def readers_own_names():
    """What the manual leaves to the reader's program."""
    call = soundfile.read("call.wav")[0][:, 0]
    return {"microphone": np.array_split(call, 20), "agent": mock.Mock(["stop", "reply"], is_playing=False)}


# Blocks that show a file or a folder


def shows_a_corpus(text):
    for name in re.findall(r"\S+\.\w{3,4}", text):
        (path := Path("shown") / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(f"call{path.suffix}", path)
    assert len(load_corpus("shown/calls").splits["train"]) == 1


def shows_an_annotation(suffix, speakers, text):
    Path(f"0001{suffix}").write_text(text)
    assert read_annotation(Path(f"0001{suffix}")).speakers == speakers


def shows_tiers(text):
    from praatio import textgrid

    grid = textgrid.Textgrid()
    for name in ("patient 7", "gaze", "doctor 1"):
        grid.addTier(textgrid.IntervalTier(name, [(1, 2, "yes")], 0, 3))
    (folder := Path("clinic")).mkdir()
    grid.save(str(folder / "visit.TextGrid"), "long_textgrid", includeBlankSpaces=True)
    shutil.copy("call.flac", folder / "visit.flac")
    (folder / "tiers.txt").write_text(text)
    assert load_corpus(folder).splits["all"][0].speakers == ("doctor 1", "patient 7")


def shows_a_manifest(text):
    event = spatial_vap.prepare_vap(corpus="calls").manifests[0].read_text().splitlines()[0]
    assert len(event.split()) == len(text.split())


def shows_a_stage(text):
    stage, *names = re.sub(r" {3,}[a-z ,']+$", "", text, flags=re.M).split()
    for name in names:
        if not name.startswith("bench/"):  # written later, by the command that upstream.md runs
            assert any(Path().glob(re.sub(r"<\w+>|\{.*\}", "*", stage + name).rstrip("/"))), name


SHOWN = {
    "calls/train/": shows_a_corpus,
    "SPEAKER ": functools.partial(shows_an_annotation, ".rttm", ("agent17", "caller4")),
    "speaker,channel,": functools.partial(shows_an_annotation, ".csv", ("agent17", "")),
    "1: doctor": shows_tiers,
    "part group conv ": shows_a_manifest,
    "runs/<name>/stage": shows_a_stage,
}


def check_shown(text):
    known = [shows for start, shows in SHOWN.items() if text.startswith(start)]
    assert known, f"This test does not know how to check:\n{text}"
    known[0](text)


# A small world

SCENES = {"scenes": {"train": 4, "valid": 2, "test": 2}, "scene": {"seconds": [2, 2], "rooms": 2}}
STAGE = {"epochs": 1, "max_steps": 1}
TINY = {
    "vap": {
        "vap": {
            "temporal": {"d_model": 16, "n_layers": 1},
            "speeds": [1],
            "segment_sec": 4,
            "segment_hop_sec": 4,
            "batch_size": 2,
            "max_steps": 2,
            "validations_per_epoch": 1,
            "num_workers": 0,
        }
    },
    "encoder": {"simulation": SCENES, "measured_scenes": 1, "recipe": {"epochs": 1, "batch_size": 4}},
    "qa": {
        "simulation": SCENES | {"questions_per_scene": 2},
        "measured_scenes": 1,
        "priming_steps": 2,
        "max_new_tokens": 2,
        "projector_hidden": 16,
        "stage1": STAGE,
        "stage2": STAGE,
        "stage3": STAGE,
    },
}


def write_presets(folder):
    for job, tiny in TINY.items():
        (folder / job).mkdir(parents=True)
        for path in sample_data(f"presets/{job}").glob("*.yaml"):
            preset = settings.merge(settings.read_yaml(path), tiny)
            if "cross" in preset.get("vap", {}):
                preset["vap"]["cross"] |= tiny["vap"]["temporal"]
            (folder / job / path.name).write_text(yaml.safe_dump(preset))


def write_calls(folder):
    """The shortest sample calls that still train, fold and choose thresholds."""
    for split, count in {"train": 3, "val": 3, "test": 1}.items():
        (folder / split).mkdir(parents=True)
        found = sorted(
            (sample_data("harper_valley") / split).glob("*.flac"), key=lambda path: soundfile.info(path).frames
        )
        for path in found[:count]:
            for suffix in (".flac", ".rttm"):
                shutil.copy(path.with_suffix(suffix), folder / split)


def write_fisher(folder, calls):
    for group, split in {"001": "train", "000": "val", "064": "test"}.items():
        call, name = calls.splits[split][0], f"fe_03_{group}01"
        for kind in ("audio", "regions_vap"):
            (folder / "p1" / kind / group).mkdir(parents=True)
        soundfile.write(folder / f"p1/audio/{group}/{name}.wav", call.read(), call.info.sample_rate)
        for side, spans in zip("AB", call.speech, strict=True):
            words = "".join(f"{start} {end} word\n" for start, end in spans)
            (folder / f"p1/regions_vap/{group}/{name}_{side}_words.txt").write_text(words)


def write_recordings(folder, call):
    samples, rate = call.read(), call.info.sample_rate
    soundfile.write(folder / "call.flac", samples, rate)
    soundfile.write(folder / "call.wav", samples[: 10 * rate].repeat(16_000 // rate, 0), 16_000)
    shutil.copy(call.audio.with_suffix(".rttm"), folder / "call.rttm")
    left_and_right = samples @ np.array([[1, 1, 0, 0], [1, -1, 0, 0]]) / 2
    soundfile.write(folder / "meeting.wav", left_and_right[: 15 * rate], rate)
    start = round(call.speech[0][0, 0] * rate)
    soundfile.write(folder / "scene.wav", left_and_right[start : start + 2 * rate], rate)


def write_small_base(hub, tokenizer):
    sizes = {"d_model": 16, "encoder_ffn_dim": 16, "encoder_layers": 1, "encoder_attention_heads": 2}
    whisper = transformers.WhisperConfig(**sizes, decoder_layers=0, decoder_attention_heads=2)
    for part in (transformers.WhisperForConditionalGeneration(whisper), transformers.WhisperFeatureExtractor()):
        part.save_pretrained(hub / "openai/whisper-tiny")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    for part in (
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=len(tokenizer))),
        tokenizer,
    ):
        part.save_pretrained(hub / "HuggingFaceTB/SmolLM2-135M-Instruct")


def mel_in_place_of_a_network(frame_hz=25, precision="fp32", tap=None):
    return Mel(frame_hz, precision)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """The folder whose `files` every page starts with, with the product pointed at the stand-ins beside them."""
    world = tmp_path_factory.mktemp("manual")
    hub, files = world / "hub", world / "files"

    def download(repository, name):
        return str((hub / repository / name).resolve(strict=True))

    torch.manual_seed(0)
    write_presets(world / "presets")
    write_calls(world / "harper_valley")
    write_small_base(hub, transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPATIAL_VAP_CACHE", str(world / "cache"))
        patch.delenv("IN_TEST", raising=False)
        for module in (settings, corpus):
            patch.setattr(module, "sample_data", world.joinpath)
        for name in ("mimi", "cpc"):
            patch.setitem(FRONTENDS, name, mel_in_place_of_a_network)
        patch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
        patch.setattr(huggingface_hub, "hf_hub_download", download)
        patch.setattr(cpc, "fetch_cpc", lambda: hub / "cpc.pt")

        (hub / "kyutai/mimi").mkdir(parents=True)
        (hub / "kyutai/mimi/model.safetensors").touch()
        for name in RELEASES:
            if any(name in code for page in PAGES for _, code in blocks(page.read_text(encoding="utf-8"))):
                export_release(build_model(vap_settings(name).vap), hub / HUB_REPOSITORY / name)

        calls = load_corpus()
        shutil.copytree(world / "harper_valley", files / "calls")
        shutil.copy(world / "presets/vap/vap_role.yaml", files)
        write_fisher(files / "fisher", calls)
        write_recordings(files, calls.splits["test"][0])
        yield world


# What a page may take from other pages. Each is made once, when it is first needed.
EARLIER = {
    "runs/first": "vap train --name first",
    "runs/second": "vap train --name second --setup speaker",
    "runs/ear": "qa train-encoder --name ear",
    "runs/qa": "qa train --name qa --beats-checkpoint runs/ear --qa-root scenes/qa",
    "scenes/qa": "qa simulate --out scenes",
}


def made_earlier(path, world):
    (folder := world / "earlier").mkdir(exist_ok=True)
    if not (folder / path).exists():
        for other in EARLIER.keys() & EARLIER[path].split():
            made_earlier(other, world)
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            run_ours(EARLIER[path].split())
    return folder


@pytest.fixture
def scratch(page, world, tmp_path, monkeypatch):
    shutil.copytree(world / "files", tmp_path, dirs_exist_ok=True)
    (tmp_path / "nbs").symlink_to(ROOT / "nbs")
    (tmp_path / "runs").mkdir()
    code = "\n".join(code for _, code in blocks(page.read_text(encoding="utf-8")))
    for path in EARLIER:
        if re.search(rf"{path}\b(?!\.)", code) and not re.search(rf"name[ =\"]+{Path(path).name}\b", code):
            whole = "scenes" if path == "scenes/qa" else path
            shutil.copytree(made_earlier(path, world) / whole, tmp_path / whole)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # papermill and plug-ins add the working folder
    monkeypatch.setattr(messages, "_terminal", None)  # notebooks redirect it
    yield
    plt.close("all")


# The tests


@each_page
def test_every_block_runs(page, scratch):
    names = readers_own_names()
    runners = {"sh": run_shell, "bash": run_shell, "python": lambda code: run_python(code, names), "text": check_shown}
    for language, code in blocks(page.read_text(encoding="utf-8")):
        print(f"--- {page.name}\n{code}", file=sys.stderr)
        runners[language](code)


@each_page
def test_commands_flags_and_files_in_the_prose_exist(page):
    flags = {*our_flags(our_parser()), "--gpus-per-node", "--gpus-per-task"}  # the last two are SLURM's
    for span in re.findall(r"`([^`\n]+)`", prose(page)):
        if re.match(r"(spatial-vap|papermill|torchrun|srun|pytest) ", span):
            for words in commands(span):
                check(words)
        elif span.startswith("--"):
            assert set(re.findall(r"--[\w-]+", span)) <= flags, span
        elif re.fullmatch(r"(nbs|tests|spatial_vap)/\S*", span):
            assert (ROOT / span).exists(), span


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link within the repository."""
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        yield (page.parent / file).resolve() if file else page, anchor


@each_page
def test_links_resolve(page):
    assert [
        (file, anchor) for file, anchor in links(page) if not file.exists() or anchor and anchor not in anchors(file)
    ] == []


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) - {file for file, _ in links(PAGES[0])} == set()


@pytest.mark.parametrize(
    "script", ["unheard-of --flag", "spatial-vap vap train --frontnd mel", "srun spatial-vap vap trian"]
)
def test_a_wrong_command_fails(script):
    with pytest.raises((AssertionError, SystemExit)):
        run_shell(script)


def test_fenced_and_indented_blocks_are_found():
    text = "Text\n\n    indented\n\n```python\nif 1:\n\n    pass\n```\n\n```\nbare\n```\n"
    assert blocks(text) == [("sh", "    indented\n"), ("python", "if 1:\n\n    pass\n"), ("sh", "bare\n")]
