import copy
import hashlib
import subprocess
import sys
import zlib
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from spatial_vap.core.audio import read_audio
from spatial_vap.core.files import hub_file, sample_data
from spatial_vap.core.messages import InputError
from spatial_vap.core.resample import resample
from spatial_vap.vap import convolution, cpc
from spatial_vap.vap.convolution import CausalConv
from spatial_vap.vap.frontend import Frontend, check_frontend
from spatial_vap.vap.frontends import build_frontend
from spatial_vap.vap.mimi import Mimi

GOLDEN = np.load(Path(__file__).parent / "golden" / "trunk.npz")
SIGNAL = torch.from_numpy(GOLDEN["frontend/pcm16k"] / 32768).float()[None]
BUILT_IN = [("mimi", 12.5), ("mimi", 25), *((name, hz) for name in ("cpc", "mel") for hz in (12.5, 25, 50))]


def noise(*shape):
    return 0.1 * torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def synthetic(module, prefix):
    """The weights that the golden CPC features were computed with."""
    tensors = {}
    for name, tensor in module.state_dict().items():
        normal = np.random.RandomState(zlib.crc32((prefix + name).encode())).standard_normal(tensor.shape)
        if "bias" in name:
            value = 0.1 * normal
        elif "batchNorm" in name or ".ln." in name:
            value = 1 + 0.1 * normal
        else:
            value = normal / np.sqrt(tensor[0].numel())
        tensors[name] = torch.from_numpy(value).float()
    return tensors


@cache
def cpc_weights():
    return synthetic(cpc.CPCEncoder(), "audio_encoder.encoder.")


@cache
def built(name, frame_hz, precision="fp32"):
    if name != "cpc":
        return build_frontend(name, frame_hz, precision)
    frontend = cpc.CPC(cpc_weights(), frame_hz, precision)
    frontend.downsample.load_state_dict(synthetic(frontend.downsample, "audio_encoder.downsample."))
    return frontend


def teardown_module():
    built.cache_clear()


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.integers(1, 3), st.integers(1, 4), st.integers(0, 4), st.lists(st.integers(8, 30), min_size=1, max_size=4))
def test_convolution_in_chunks_is_a_padded_convolution(inputs, stride, overlap, sizes):
    torch.manual_seed(0)
    conv, steps, state = CausalConv(inputs, 12, stride + overlap, stride), noise(2, sum(sizes), inputs), {}
    expected = functional.conv1d(functional.pad(steps.mT, (overlap, 0)), conv.weight, conv.bias, stride).mT
    assert_close(torch.cat([conv(chunk, state) for chunk in steps.split(sizes, dim=1)], dim=1), expected)
    with mock.patch.object(convolution, "_LARGE", 0):
        state = {}
        assert_close(torch.cat([conv(chunk, state) for chunk in steps.split(sizes, dim=1)], dim=1), expected)


@pytest.mark.parametrize(
    ("name", "frame_hz", "key", "tolerance"),
    [
        ("mimi", 25, "mimi_encoder", 1e-5),
        ("mimi", 12.5, "mimi_latent", 1e-5),
        ("cpc", 50, "cpc_50", 1e-4),
        ("cpc", 25, "cpc_25", 1e-4),
        ("cpc", 12.5, "cpc_12_5", 1e-4),
    ],
)
def test_golden(name, frame_hz, key, tolerance):
    found = built(name, frame_hz)(SIGNAL)[0].detach().numpy()
    assert_close(found, GOLDEN[f"frontend/{key}"], atol=tolerance, rtol=0)


def test_mimi_agrees_with_transformers_on_30_s_of_speech():
    from transformers import MimiModel

    samples, rate = read_audio(sample_data("harper_valley") / "val" / "22b45adfc12b4c93.flac")
    speech = resample(torch.from_numpy(samples.mean(axis=1)), rate, 16_000)[None, :480_000]
    reference, mimi = MimiModel.from_pretrained("kyutai/mimi"), built("mimi", 25)
    with torch.no_grad():
        convolved = reference.encoder.encoder_seanet(mimi.resampler(speech, {})[:, None])
        expected = reference.encoder.encoder_transformer(convolved.mT).last_hidden_state
        latent = reference.encoder.downsample(expected.mT).mT
    assert expected.shape == (1, 750, 512)
    assert_close(mimi(speech), expected, atol=1e-5, rtol=0)
    assert_close(built("mimi", 12.5)(speech), latent, atol=1e-5 * latent.abs().max().clamp(min=1).item(), rtol=0)
    assert (built("mimi", 25, "bf16")(speech) - expected).norm() < 0.015 * expected.norm()

    unbounded = Mimi(reference.state_dict(), window=None)(speech[:, : 300 * 640])
    assert_close(unbounded[:, :250], expected[:, :250], atol=1e-5, rtol=0)
    assert (unbounded[:, 250:] - expected[:, 250:300]).norm() > 0.02 * expected[:, 250:300].norm()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("name", "frame_hz"), BUILT_IN)
def test_contract(name, frame_hz, precision):
    frontend = built(name, frame_hz, precision)
    check_frontend(frontend)
    audio = noise(1, 2 * frontend.hop)
    with torch.autocast("cpu", torch.bfloat16):
        inside = frontend.encode(audio.clone().requires_grad_(), {})
    assert torch.equal(inside, frontend.encode(audio, {})) and not inside.requires_grad
    assert frontend(noise(1, frontend.hop + 1)).shape == (1, 2, frontend.width)
    assert frontend.fingerprint() == built(name, frame_hz).fingerprint()


@pytest.mark.parametrize("name", ["mimi", "cpc", "mel"])
def test_blocks_rows_and_snapshots_change_nothing(name, monkeypatch):
    frontend, audio, state = built(name, 25), noise(3, 30 * 640), {}
    alone = torch.cat([frontend(row[None]) for row in audio])
    assert_close(frontend(audio), alone, atol=1e-4 * alone.std().item() + 1e-5, rtol=0)
    monkeypatch.setattr(type(frontend), "block_seconds", lambda self, device: 1)
    monkeypatch.setattr(convolution, "_LARGE", 0)
    frontend(audio[:, :6400], state)
    for snapshot in (dict(state), state):
        assert_close(frontend(audio[:, 6400:], snapshot), alone[:, 10:], atol=1e-4 * alone.std().item() + 1e-5, rtol=0)


def test_only_the_cpc_downsampler_trains():
    frontend = cpc.CPC(cpc_weights()).train()
    before = frontend.fingerprint()
    frontend(SIGNAL).square().sum().backward()
    torch.optim.SGD(frontend.downsample.parameters(), lr=0.1).step()
    trained = {name for name, parameter in frontend.named_parameters() if parameter.grad is not None}
    parts = ("1.weight", "1.bias", "2.ln.weight", "2.ln.bias")
    assert trained == {f"downsample.{block}.{part}" for block in (0, 1) for part in parts}
    assert frontend.downsample.training and not frontend.encoder.training
    assert frontend.fingerprint() == before == copy.deepcopy(frontend).fingerprint()


def test_mimi_fingerprint_follows_weights_and_options():
    tensors = load_file(hub_file("kyutai/mimi", "model.safetensors"))
    usual, name = built("mimi", 25).fingerprint(), "encoder.layers.3.conv.weight"
    assert Mimi(tensors).fingerprint() == usual
    others = [built("mimi", 12.5), Mimi(tensors, window=100), Mimi(tensors | {name: tensors[name] * (1 + 1e-6)})]
    assert len({usual, *(other.fingerprint() for other in others)}) == 4


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("wav2vec", {}, "no frontend 'wav2vec'"),
        ("ears.py/:Ears", {}, "module:attribute"),
        ("no_such_ears:Ears", {}, "Cannot import"),
        ("json:JSONDecoder", {}, "no subclass"),
        ("mel", {"bands": 3}, "bands"),
        ("mel", {"frame_hz": 30}, "12.5, 25 or 50"),
        ("mel", {"precision": "fp16"}, "fp32 or bf16"),
        ("mimi", {"frame_hz": 50}, "frame_hz is 50"),
        ("mimi", {"frame_hz": 25, "tap": "latent"}, "tap is 'latent'"),
        ("mimi", {"tap": "decoder"}, "tap is 'decoder'"),
        ("mimi", {"window": 0}, "window"),
        ("cpc", {"checkpoint": "absent.pt"}, "absent.pt does not exist"),
    ],
)
def test_bad_choices_are_refused(name, options, cause):
    with pytest.raises(InputError, match=cause):
        build_frontend(name, **options)


def test_bad_checkpoints_are_refused(tmp_path):
    (tmp_path / "model.safetensors").write_text("half a download")
    with pytest.raises(InputError, match="damaged"):
        build_frontend("mimi", repo_id=tmp_path)
    save_file({"encoder.layers.0.conv.bias": torch.zeros(3)}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="missing.*misshapen"):
        build_frontend("mimi", repo_id=tmp_path)
    for saved, cause in [([1], "no 'weights'"), ({"weights": dict(list(cpc_weights().items())[1:])}, "1 missing")]:
        torch.save(saved, tmp_path / "cpc.pt")
        with pytest.raises(InputError, match=cause):
            build_frontend("cpc", checkpoint=tmp_path / "cpc.pt")


def test_cpc_is_fetched_once_and_hash_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("SPATIAL_VAP_CACHE", str(tmp_path / "cache"))
    served = tmp_path / "cpc-00000000.pt"
    monkeypatch.setattr(cpc, "CPC_URL", served.as_uri())
    with pytest.raises(InputError, match="Could not download.*checkpoint option"):
        build_frontend("cpc")
    torch.save({"config": {"arMode": "LSTM"}, "weights": cpc_weights()}, served)
    with pytest.raises(InputError, match="invalid hash"):
        build_frontend("cpc")
    assert not any(path.is_file() for path in (tmp_path / "cache").rglob("*"))

    served = served.rename(tmp_path / f"cpc-{hashlib.sha256(served.read_bytes()).hexdigest()[:8]}.pt")
    monkeypatch.setattr(cpc, "CPC_URL", served.as_uri())
    fetched = build_frontend("cpc")
    served.unlink()
    assert fetched.fingerprint() == build_frontend("cpc").fingerprint() == built("cpc", 25).fingerprint()


PLUG_IN = """
from spatial_vap.vap.frontend import Frontend

class Ears(Frontend):
    def __init__(self, frame_hz, precision, gain=1.0):
        super().__init__(4, frame_hz, precision)
        self.gain, self.squash, self.tags = gain, lambda x: x.tanh(), {"a", "b", "c"}

    def encode_block(self, audio, state):
        return self.squash(self.gain * audio.unflatten(1, (-1, 4, self.hop // 4)).std(-1))
"""


def test_a_plug_in_is_found_in_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    Path("own_ears.py").write_text(PLUG_IN)
    Path("edited_ears.py").write_text(PLUG_IN.replace(".std(", ".var("))
    ears = build_frontend("own_ears:Ears")
    check_frontend(ears)
    others = [build_frontend("own_ears:Ears", gain=2.0), build_frontend("edited_ears:Ears")]
    assert len({frontend.fingerprint() for frontend in [ears, *others]}) == 3
    script = "from own_ears import Ears; print(Ears(25, 'bf16').fingerprint())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ears.fingerprint()


def test_a_class_without_a_file_is_told_from_its_edit():
    fingerprints = set()
    for source in (PLUG_IN, PLUG_IN, PLUG_IN.replace(".std(", ".var(")):
        cell = {"__name__": "notebook"}
        exec(source, cell)
        fingerprints.add(cell["Ears"](25, "fp32").fingerprint())
    assert len(fingerprints) == 2


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda frames: frames[:, 1:], "shape"),
        (lambda frames: frames.log(), "not finite"),
        (lambda frames: frames + torch.rand_like(frames), "twice"),
        (lambda frames: frames + 0.01 * frames.roll(-1, 1), "not causal"),
        (lambda frames: frames - frames.mean(0), "other rows"),
        (lambda frames: frames.cumsum(1), "chunks"),
    ],
)
def test_the_check_names_the_broken_promise(fault, cause):
    class Faulty(Frontend):
        def encode_block(self, audio, state):
            return fault(audio.unflatten(1, (-1, 4, 160)).std(-1))

    with pytest.raises(InputError, match=cause):
        check_frontend(Faulty(4, 25))


def test_frozen_layers_stay_in_eval_mode():
    frontend = Frontend(4, 25)
    frontend.frozen = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).requires_grad_(False)
    frontend.dropout = nn.Dropout()
    nn.Sequential(frontend).train()
    assert frontend.dropout.training and not frontend.frozen[1].training
