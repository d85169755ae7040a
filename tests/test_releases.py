"""Upstream's configs, flags and releases. The releases are written here, in its format, from the golden weights."""

import json
import sys
from pathlib import Path
from unittest.mock import MagicMock

import huggingface_hub
import numpy as np
import pytest
import torch
import yaml
from conftest import TINY_VAP
from hypothesis import given, settings
from hypothesis import strategies as st

from spatial_vap import Codebook, InputError, load_vap, train_vap, vap_settings
from spatial_vap.cli import main
from spatial_vap.core.files import load_tensors, sample_data
from spatial_vap.vap import cpc
from spatial_vap.vap.exporting import export_release, release_config
from spatial_vap.vap.frontend import Frontend
from spatial_vap.vap.frontends import FRONTENDS
from spatial_vap.vap.model import build_model
from spatial_vap.vap.recipe import Recipe, what_it_is
from spatial_vap.vap.releases import HUB_REPOSITORY, RELEASES, from_upstream
from spatial_vap.vap.training import VapLearner

GOLDEN = np.load(Path(__file__).parent / "golden" / "trunk.npz")
CASES = sorted(key.split("/")[0] for key in GOLDEN if key.endswith("/config"))
TINY_FLAGS = [f"--set={key}={json.dumps(value)}" for key, value in TINY_VAP.items()]
BRIEF = {"vap.batch_size": 2, "vap.max_steps": 2, "vap.segment_sec": 2, "vap.num_workers": 0}

UPSTREAM_CONFIG = """
fisher_path: {corpus}
checkpoint_dir: {runs}
vap:
  batch_size: 64
  num_workers: 16
  max_epochs: 5
  lr: 1e-3
  weight_decay: 0.01
  warmup_ratio: 0.1
  min_lr: 1e-4
  precision: bf16-mixed
  gradient_clip_val: 1.0
  accumulate_grad_batches: 1
  matmul_precision: high
  checkpoint_monitor: val/loss
  checkpoint_mode: min
  source: npy
  projection_window:
    bin_sec: [1.4, 0.6, 0.6, 1.4]
    num_hist_bins: 2
    frame_hz: 25
    threshold: 0.5
    mode: role_relative
    cut_center_frame: false
  temporal: {{d_model: 256, m_ff: 3, n_heads: 4, n_layers: 4, dropout: 0.1, activation: GELU, causal: true}}
"""


@pytest.fixture
def config(calls, tmp_path):
    (tmp_path / "upstream.yaml").write_text(UPSTREAM_CONFIG.format(corpus=calls, runs=tmp_path / "checkpoints"))
    return tmp_path / "upstream.yaml"


@pytest.fixture
def random_cpc(tmp_path, monkeypatch):
    torch.manual_seed(0)
    torch.save({"weights": cpc.CPCEncoder().state_dict()}, tmp_path / "cpc.pt")
    monkeypatch.setattr(cpc, "fetch_cpc", lambda: tmp_path / "cpc.pt")


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        code, output = main([*map(str, arguments), "--json"]), capsys.readouterr()
        return json.loads(output.out) if code == 0 else (code, output.err)

    return run


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder that stands in for the Hugging Face hub."""

    def download(repository, name):
        (tmp_path / "hub" / repository / name).stat()
        return str(tmp_path / "hub" / repository / name)

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return tmp_path / "hub"


def golden_release(case, folder, monkeypatch):
    """Write the release of a golden model, whose frontend gives the golden features whatever it hears."""
    arrays = {key.removeprefix(f"{case}/"): GOLDEN[key] for key in GOLDEN if key.startswith(f"{case}/")}
    block = json.loads(str(arrays.pop("config"))) | {"batch_size": 64, "precision": "16-mixed", "source": "npy"}
    tensors = {key: torch.from_numpy(array).float() for key, array in arrays.items()}

    class Golden(Frontend):
        def __init__(self, precision):
            super().__init__(tensors["features"].shape[-1], 25, precision)

        def encode_block(self, audio, state):
            return tensors["features"][0]

    monkeypatch.setitem(FRONTENDS, "cpc", Golden)
    folder.mkdir(parents=True)
    torch.save({key[8:]: value for key, value in tensors.items() if key.startswith("weights/")}, folder / "weights.pt")
    (folder / "config.yaml").write_text(yaml.safe_dump({"vap": block}))
    (folder / "provenance.json").write_text('{"module": "vap", "epoch": 4}')
    return block, tensors


@pytest.mark.parametrize("case", CASES)
def test_every_wrapping_of_a_release_gives_upstreams_logits(case, hub, tmp_path, monkeypatch):
    folder = hub / HUB_REPOSITORY / "vap-role-cpc"
    block, golden = golden_release(case, folder, monkeypatch)
    state = load_tensors(folder / "weights.pt") | {"audio_encoder.encoder.gEncoder.conv0.bias": torch.zeros(256)}
    lightning = {"state_dict": {f"model.{name}": value for name, value in state.items()}, "global_step": 7}
    torch.save(lightning | {"hyper_parameters": {"cfg": {"fisher_path": "/data", "vap": block}}}, tmp_path / "a.ckpt")
    for source in ("vap-role-cpc", folder, folder / "weights.pt", tmp_path / "a.ckpt"):
        model = load_vap(source)
        logits = model(torch.zeros(1, model.channels, 20 * 640), golden.get("vad"))
        torch.testing.assert_close(logits, golden["logits"], atol=1e-4, rtol=0)
        assert model.recipe.temporal.window_sec is None and not any(model.conditioner.identity)
        assert model.training_facts == {"event_rule": "upstream"}


class Program:
    def __reduce__(self):
        return print, ("ran",)


def change_weights(folder, change):
    torch.save(change(load_tensors(folder / "weights.pt")), folder / "weights.pt")


SPOILT = {
    "1 unexpected": lambda folder: change_weights(folder, lambda found: found | {"extra": torch.ones(1)}),
    "1 missing": lambda folder: change_weights(folder, lambda found: dict(sorted(found.items())[1:])),
    "asks to run code": lambda folder: change_weights(folder, lambda found: found | {"extra": Program()}),
    "weights.pt does not exist": lambda folder: (folder / "weights.pt").unlink(),
    "no config.yaml": lambda folder: (folder / "config.yaml").unlink(),
    "no `vap` block": lambda folder: (folder / "config.yaml").write_text("asd: {}"),
    "If you trust": lambda folder: (folder / "config.yaml").write_text("vap: {temporal: {}, audio_encoder: 'a:B'}"),
}


@pytest.mark.parametrize("message", SPOILT)
def test_a_spoilt_release_names_its_fault(message, tmp_path, monkeypatch):
    golden_release("mono_alibi", tmp_path / "release", monkeypatch)
    SPOILT[message](tmp_path / "release")
    with pytest.raises(InputError, match=message):
        load_vap(tmp_path / "release")
    with pytest.raises(InputError, match=message):
        train_vap(weights=tmp_path / "release", runs=tmp_path / "runs")


PARAMETERS = {
    "vap_role": 3_055_752,
    "vap_role_cpc_50hz": 2_858_376,
    "vap_role_mimi": 2_793_352,
    "vap_role_mimi_12hz": 2_793_352,
    "vap_speaker": 3_942_656,
    "vap_speaker_cpc_50hz": 3_745_280,
    "vap_speaker_mimi": 3_680_256,
    "vap_speaker_mimi_12hz": 3_680_256,
    "vap_speaker_mono_cpc_50hz": 2_890_496,
    "vap_speaker_mono_mimi": 2_825_472,
    "vap_speaker_mono_mimi_12hz": 2_825_472,
}


@pytest.fixture
def short_calls(calls):
    """Four seconds of each call, for the frontends that are slow on a CPU."""
    import soundfile

    for audio in calls.rglob("*.flac"):
        soundfile.write(audio, soundfile.read(audio, 32_000, start=40_000)[0], 8000)
        turns = [(1, 0.1, 1.4), (2, 2.0, 1.8)]
        lines = [
            f"SPEAKER x {side} {start} {length} <NA> <NA> {audio.stem}{side} <NA> <NA>" for side, start, length in turns
        ]
        audio.with_suffix(".rttm").write_text("\n".join(lines))
    return calls


@pytest.mark.parametrize("preset", RELEASES.values())
def test_each_preset_trains_exports_and_reloads(preset, short_calls, random_cpc, tmp_path):
    overrides = BRIEF | {"vap.segment_hop_sec": 0.4, "vap.precision": "32-true"}
    run = train_vap(config=preset, corpus=short_calls, runs=tmp_path, accelerator="cpu", overrides=overrides)
    model = load_vap(run)
    assert run.history["step"].tolist() == [1, 2] and export_release(model, tmp_path / "out") == []
    assert (
        sum(tensor.numel() for tensor in load_tensors(tmp_path / "out" / "weights.pt").values()) == PARAMETERS[preset]
    )
    audio = torch.rand(1, model.channels, 7680) - 0.5
    vad = torch.rand(1, 2, 7680 // model.audio_encoder.hop).round()
    assert torch.equal(load_vap(tmp_path / "out")(audio, vad), model(audio, vad))


@pytest.mark.parametrize(("release", "preset"), RELEASES.items())
def test_a_preset_is_upstreams_recipe_by_name_or_path(release, preset):
    chosen = vap_settings(preset)
    assert chosen == vap_settings(sample_data("presets/vap") / f"{preset}.yaml") == vap_settings(release)
    recipe = chosen.vap
    assert (recipe.speeds, recipe.noisy_share, recipe.feature_dropout) == ([1], 0, 0)
    assert (recipe.gain_control, recipe.bandwidth_hz, chosen.event_rule) == (False, None, "upstream")
    assert (recipe.segment_sec, recipe.segment_hop_sec, recipe.batch_size * recipe.accumulate_grad_batches) == (
        30,
        20,
        64,
    )
    assert not any(stack.window_sec for stack in (recipe.temporal, recipe.cross) if stack)


def test_upstreams_file_is_its_preset_and_any_key_can_be_set(config, calls):
    chosen = vap_settings(config, overrides={"vap.audio_encoder.frame_hz": 25})
    assert chosen.vap == vap_settings("vap_role").vap and (chosen.corpus, chosen.runs.name) == (calls, "checkpoints")
    assert vap_settings(config, overrides={"fisher_path": "/other"}) == vap_settings(config, corpus="/other")
    mimi = {"vap.audio_encoder": "mimi", "vap.audio_encoder.tap": "encoder"}
    assert vap_settings(config, overrides=mimi).vap == vap_settings("vap_role_mimi").vap
    assert vap_settings("vap_role_mimi", overrides={"vap.audio_encoder": "cpc"}).vap == vap_settings(config).vap
    assert build_model(vap_settings(config, setup="speaker", frontend="mel").vap).codebook.bin_sec == (
        0.2,
        0.4,
        0.6,
        0.8,
    )
    assert build_model(vap_settings("vap_role_mimi_12hz", frontend="mel").vap).audio_encoder.frame_hz == 12.5
    with pytest.raises(InputError, match="Did you mean checkpoint_mode"):
        vap_settings(config, overrides={"vap.checkpoint_mod": "max"})


def test_upstreams_flags(config, cli, tmp_path, monkeypatch):
    wandb = MagicMock()
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    command = ["vap", "train", "--config", config, "--set", "vap.audio_encoder=mel", *TINY_FLAGS]
    first = cli(*command, "--name", "first", "--seed", 1, "--wandb", "--wandb-project", "turns")
    run = tmp_path / "checkpoints" / "first"
    assert first["path"] == str(run) and wandb.init.call_args.kwargs["project"] == "turns"
    *rows, final = (call.args[0] for call in wandb.init().__enter__().log.call_args_list)
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5] and final["test/loss"] == first["metrics"]["test/loss"]

    assert cli("vap", "export", run, "--format", "release", "--out", tmp_path / "out")["format"] == "release"
    for model in (
        ["--name", "first"],
        ["--checkpoint", run / "checkpoints/best.ckpt"],
        ["--weights", tmp_path / "out"],
    ):
        assert cli(*command, "--test", *model)["test/loss"] == pytest.approx(final["test/loss"], rel=0.01)
    assert cli("vap", "train", "--test", "--name", "first", "--runs", run.parent)["event_rule"] == "upstream"
    assert cli(*command, "--test", "--name", "first", "--protocol", "clips")["source"] == "npy"
    narrow = cli(*command, "--test", "--name", "first", "--set", "vap.temporal.window_sec=0.2")
    assert narrow["test/loss"] != cli(*command, "--test", "--name", "first")["test/loss"]
    assert "needs a model" in cli(*command, "--test")[1]
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in cli(*command, "--wandb")[1]
    assert [path.name for path in run.parent.iterdir()] == ["first"]


def test_a_run_is_tested_again_on_the_calls_that_it_held_out(train_tiny, calls, cli, tmp_path):
    for path in list(calls.glob("*/*")):
        path.rename(calls / path.name)
    run = train_tiny(name="pooled")
    tested = cli("vap", "train", "--test", "--name", "pooled", "--set", f"checkpoint_dir={run.path.parent}")
    for again in (tested, cli("vap", "evaluate", run.path, "--corpus", calls, "--split", "test")):
        assert again["test/loss"] == pytest.approx(run.metrics["test/loss"], rel=0.01)
        assert again["recordings_trained_on"] == 0


def test_a_release_is_tested_by_upstreams_event_rule(calls, cli, tmp_path):
    export_release(build_model(vap_settings("vap_role", frontend="mel").vap), tmp_path / "release")
    command = ["vap", "train", "--test", "--weights", tmp_path / "release", "--corpus", calls]
    assert cli(*command)["event_rule"] == "upstream"
    assert cli(*command, "--set", "event_rule=loose")["event_rule"] == "loose"


def test_short_names_replace_what_belonged_to_the_preset():
    assert vap_settings("vap_speaker", setup="role").vap.temporal == vap_settings("vap_role").vap.temporal
    for preset, other, rate in [("vap_role", "vap_role_mimi_12hz", 12.5), ("vap_role_mimi_12hz", "vap_role", 25)]:
        books = (
            settings.vap.projection_window for settings in (vap_settings(preset, frame_hz=rate), vap_settings(other))
        )
        assert len({tuple(Codebook(**book.model_dump()).bin_frames) for book in books}) == 1


def test_weights_choose_the_model_and_not_the_schedule(train_tiny, calls, tmp_path):
    first = train_tiny(setup="speaker", pos_encoding="rope")
    export_release(load_vap(first), tmp_path / "out")
    still = BRIEF | {"vap.lr": 1e-9}
    choices = {"weights": tmp_path / "out", "corpus": calls, "runs": tmp_path, "name": "next", "overrides": still}
    second = train_vap(config="vap_role", **choices)
    before, after = load_vap(first), load_vap(second)
    assert what_it_is(after.recipe) == what_it_is(load_vap(tmp_path / "out").recipe)
    assert (after.recipe.arch, after.recipe.cross.pos_encoding) == ("stereo", "rope")
    assert (after.recipe.batch_size, after.recipe.speeds) == (2, [1])
    torch.testing.assert_close(after.trained_state(), before.trained_state(), atol=1e-6, rtol=0)
    change_weights(tmp_path / "out", lambda found: {name: tensor * 2 for name, tensor in found.items()})
    with pytest.raises(InputError, match="weights have changed"):
        train_vap(config="vap_role", **choices)


def test_a_runs_last_checkpoint_resumes_it(train_tiny, tmp_path, monkeypatch):
    def die(self, step):
        if step == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(VapLearner, "after_step", die)
        train_tiny(name="killed")
    resumed = train_vap(checkpoint=tmp_path / "runs" / "killed" / "checkpoints" / "last.ckpt")
    assert resumed.path.name == "killed" and resumed.metrics == train_tiny().metrics


def test_the_monitor_chooses_the_best_checkpoint(train_tiny):
    run = train_tiny({"vap.checkpoint_monitor": "train/loss", "vap.checkpoint_mode": "max"})
    assert run.metrics["train/loss"] == pytest.approx(run.history.dropna()["train/loss"].max())


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    st.sampled_from(["role", "speaker", "speaker_mono"]),
    st.sampled_from([12.5, 25, 50]),
    st.lists(st.sampled_from([None, 2.0]), min_size=2, max_size=2),
    st.booleans(),
)
def test_an_export_keeps_every_setting_and_names_those_that_upstream_lacks(setup, frame_hz, windows, gain_control):
    overrides = {"vap.temporal": {"d_model": 8, "window_sec": windows[0]}, "vap.gain_control": gain_control}
    overrides |= {"vap.bandwidth_hz": None} | ({} if setup == "role" else {"vap.cross.window_sec": windows[1]})
    model = build_model(vap_settings(frontend="mel", setup=setup, frame_hz=frame_hz, overrides=overrides).vap)
    block, ignored = release_config(model)
    again = Recipe.parse(from_upstream(block))
    spelt_out = {"projection_window", "precision", "source"}
    assert again.model_dump(exclude=spelt_out) == model.recipe.model_dump(exclude=spelt_out)
    assert ("gain_control" in ignored, "temporal.window_sec" in ignored) == (gain_control, bool(windows[0]))


def test_download_fetches_a_release_with_its_frontend(cli, hub, random_cpc, tmp_path, monkeypatch):
    golden_release("mono_alibi", hub / HUB_REPOSITORY / "vap-role-cpc", monkeypatch)
    files = ["kyutai/mimi/model.safetensors", "dieKarotte/Spatial-Omni/SO-Encoder/SO-Encoder.pt"]
    for name in files:
        (hub / name).parent.mkdir(parents=True)
        (hub / name).touch()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: hub / name)
    assert cli("download", "vap-role-cpc", "mimi", "so-encoder", "nvidia/audio-flamingo-3-hf") == {
        "vap-role-cpc": [str(hub / HUB_REPOSITORY / "vap-role-cpc"), str(tmp_path / "cpc.pt")],
        "mimi": [str(hub / files[0])],
        "so-encoder": [str(hub / files[1])],
        "nvidia/audio-flamingo-3-hf": [str(hub / "nvidia/audio-flamingo-3-hf")],
    }
    assert "Did you mean mimi?" in cli("download", "cpc", "mimmi")[1]
    assert "Could not download vap-role-mimi/config.yaml" in cli("download", "vap-role-mimi")[1]
    assert "whisper-tiny" in cli("download", "small")[1]
