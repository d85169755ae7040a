"""The spatial encoder and its projectors, against outputs of upstream's code on small seeded weights."""

import json
import sys
import types
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.nn import functional
from torch.testing import assert_close

from spatial_vap.core.messages import InputError
from spatial_vap.spatial import encoder_files
from spatial_vap.spatial.branch import GroupNorm
from spatial_vap.spatial.config import MAX_SAMPLES, MIN_SAMPLES, EncoderConfig, token_count
from spatial_vap.spatial.dataset import read_vocabulary
from spatial_vap.spatial.encoder import SpatialEncoder, clip_features
from spatial_vap.spatial.projector import build_projector, fit_rows, placeholder_count

GOLDEN = Path(__file__).parent / "golden"
UPSTREAM = json.loads((GOLDEN / "encoder_tiny.json").read_text())["encoder"]
WEIGHTS = load_file(GOLDEN / "encoder_tiny.safetensors")
IO = load_file(GOLDEN / "encoder_tiny_io.safetensors")
AUDIO = IO["waveform"]
SMALL = {
    "mel_bins": 64, "width": 16, "patch_width": 8, "position_kernel": 5, "position_groups": 2, "trunk_layers": 1,
    "trunk_heads": 2, "trunk_ffn": 16, "cnn_channels": [8, 12], "cnn_strides": [(2, 3), (5, 2)], "cnn_keeps_frequency": True,
    "spatial_width": 8, "frame_queries": True, "class_demixer": False, "spatial_demixer": False, "class_mlp": False,
    "classes": ["dog", "rain"], "tracks": 2,
}  # fmt: skip
NO_LAYERS = {f"{part}_layers": 0 for part in ("trunk", "readout", "spatial", "fusion", "track", "time")}


def assert_golden(found, name):
    assert_close(found, IO[name], atol=2e-3 if name == "features" else 1e-4, rtol=0)


def save(folder, stored):
    torch.save(stored, folder / "encoder.pt")
    return folder / "encoder.pt"


def so_file(folder, config=UPSTREAM, weights=WEIGHTS):
    return save(folder, {"model_state_dict": weights, "train_cfg": {"model": config, "batch_size": 8}, "epoch": 24})


@pytest.fixture(scope="module")
def golden_file(tmp_path_factory):
    return so_file(tmp_path_factory.mktemp("golden"))


@pytest.fixture(scope="module")
def encoder(golden_file):
    return SpatialEncoder.from_checkpoint(golden_file)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad])
def test_every_golden_tensor(golden_file, mode):
    encoder, padded = (SpatialEncoder.from_checkpoint(golden_file, pad_to_seconds=seconds) for seconds in (None, 20))
    projector = build_projector("pixel_shuffle", 32, 20, 24)
    projector.load_state_dict(load_file(GOLDEN / "projector_tiny.safetensors"))
    found = {}
    with mode():
        found["tokens_first_10400"] = encoder(AUDIO[..., :10_400]).tokens
        found["tokens_padded_to_20s"] = padded(AUDIO).tokens
        watched = {"patch_tokens": encoder.patch_embedding, "trunk_out": encoder.encoder}
        watched |= {"semantic": encoder.temporal_readout, "local_projected": encoder.local_spatial_proj}
        for name, module in watched.items():
            module.register_forward_hook(lambda _, __, output, name=name: found.update({name: output}))
        encoded = encoder(AUDIO)
        found["patch_tokens"] = found["patch_tokens"].flatten(2).mT
        found |= {
            "features": clip_features(AUDIO, encoder.config),
            "tokens": encoded.tokens,
            "projected": projector(encoded.tokens),
        }
        found["local_frames"] = encoder.local_spatial_encoder.frames(found["features"])
        heads = ["head_activity", "head_class_logits", "head_direction", "head_distance"]
        found |= dict(zip(heads, encoder.detect(encoded), strict=True))
    assert set(found) == set(IO) - {"waveform"}
    for name, tensor in found.items():
        assert_golden(tensor, name)


def released_shapes():
    shapes = {}

    def layer(name, *shape):
        shapes.update({f"{name}.weight": shape, f"{name}.bias": shape[:1]})

    def attention(name, d=768):
        shapes.update({f"{name}.in_proj_weight": (3 * d, d), f"{name}.in_proj_bias": (3 * d,)})
        layer(f"{name}.out_proj", d, d)

    def norms(prefix, names, d=768):
        for name in names.split():
            layer(prefix + name, d)

    def block(name, d=768):
        attention(f"{name}.self_attn", d)
        layer(f"{name}.linear1", 4 * d, d)
        layer(f"{name}.linear2", d, 4 * d)
        norms(name, ".norm1 .norm2", d)

    shapes["patch_embedding.proj.weight"] = (512, 1, 16, 16)
    layer("layer_norm", 512)
    layer("post_extract_proj", 768, 512)
    for name, shape in {"weight_g": (1, 1, 128), "weight_v": (768, 48, 128), "bias": (768,)}.items():
        shapes[f"encoder.pos_conv.0.{name}"] = shape
    for name in (f"encoder.layers.{index}" for index in range(12)):
        for part in ("q", "k", "v", "out"):
            layer(f"{name}.self_attn.{part}_proj", 768, 768)
        layer(f"{name}.self_attn.grep_linear", 8, 64)
        shapes[f"{name}.self_attn.grep_a"] = (1, 12, 1, 1)
        shapes[f"{name}.self_attn.relative_attention_bias.weight"] = (320, 12)
        layer(f"{name}.fc1", 3072, 768)
        layer(f"{name}.fc2", 768, 3072)
        norms(name, ".self_attn_layer_norm .final_layer_norm")
    block("temporal_readout.encoder.layers.0")
    for index, inputs, outputs in [(0, 7, 64), (3, 64, 128), (6, 128, 256)]:
        shapes[f"local_spatial_encoder.cnn.{index}.weight"] = (outputs, inputs, 3, 3)
        layer(f"local_spatial_encoder.cnn.{index + 1}", outputs)
    for index in range(2):
        block(f"local_spatial_encoder.temporal_attention.layers.{index}", 256)
        name = f"local_spatial_fuser.blocks.{index}"
        norms(name, ".semantic_norm .spatial_norm .ffn_norm")
        attention(f"{name}.cross_attn")
        for part, shape in {"cross_gate": (768, 1536), "ffn.0": (3072, 768), "ffn.3": (768, 3072)}.items():
            layer(f"{name}.{part}", *shape)
    layer("local_spatial_encoder.final_norm", 256)
    layer("local_spatial_proj", 768, 256)
    layer("local_spatial_fuser.direct_gate", 768, 1536)
    norms("local_spatial_fuser", ".out_semantic_norm .out_spatial_norm")
    norms("", "encoder.layer_norm temporal_readout.final_norm local_spatial_fusion_norm source_query_decoder.out_norm")
    shapes.update({"source_query_decoder.query": (4, 768), "source_query_decoder.time_pos": (64, 768)})
    for name in ("track_decoder.layers.0", "track_decoder.layers.1", "time_decoder.layers.0"):
        block(f"source_query_decoder.{name}")
        attention(f"source_query_decoder.{name}.multihead_attn")
        layer(f"source_query_decoder.{name}.norm3", 768)
    heads = "frame_track_prediction_heads"
    for name, shape in {
        "input_norm": (768,), "activity_head": (1, 768), "class_head": (63, 768), "direction_head.0": (768, 768),
        "direction_head.3": (3, 768), "distance_head.0": (768, 768), "distance_head.3": (1, 768),
        "class_head_mlp.0": (1536, 768), "class_head_mlp.3": (1536,), "class_head_mlp.4": (63, 1536),
    }.items():  # fmt: skip
        layer(f"{heads}.{name}", *shape)
    shapes[f"{heads}.class_head_mlp_gate"] = (1,)
    for name in (f"{heads}.class_head_demixer", f"{heads}.spatial_head_demixer"):
        norms(name, ".q_norm .kv_norm")
        attention(f"{name}.layers.0")
        layer(f"{name}.out_proj", 768, 768)
        shapes[f"{name}.gate"] = (1,)
    return shapes


def test_released_names_and_shapes():
    with torch.device("meta"):
        released, token_path = SpatialEncoder(EncoderConfig()), SpatialEncoder(EncoderConfig(heads=False))
    assert {name: tuple(tensor.shape) for name, tensor in released.state_dict().items()} == released_shapes()
    # Upstream's file has 454 tensors. Twelve are unused: six of a patch adapter and six of an inner projector.
    unused = (1 + 32 * 8 + 32 * 10 + 512 * 32 * 256) + (768 * 769 + 2 * 768 + 4096 * 769)
    assert len(released.state_dict()) == 454 - 12
    assert sum(parameter.numel() for parameter in released.parameters()) == 162_050_935 - unused
    assert round(sum(parameter.numel() for parameter in token_path.parameters()) / 1e6, 1) == 117.3


@settings(derandomize=True, deadline=None, max_examples=8)
@given(st.lists(st.sampled_from([MIN_SAMPLES, 8_000]) | st.integers(MIN_SAMPLES, 24_000), min_size=2, max_size=4))
def test_batch_mates_change_nothing(encoder, lengths):
    audio = 0.1 * torch.randn(len(lengths), 4, 24_000, generator=torch.Generator().manual_seed(0))
    for row, length in enumerate(lengths):
        audio[row, :, length:] = torch.nan
    with torch.no_grad():
        together = encoder(audio, lengths)
        tracks = encoder.detect(together)
        for row, length in enumerate(lengths):
            alone, count = encoder(audio[row, None, :, :length]), token_count(length)
            assert together.counts[row] == count and not together.tokens[row, count:].any()
            assert_close(together.tokens[row, :count], alone.tokens[0], atol=1e-4, rtol=0)
            for ours, theirs in zip(tracks, encoder.detect(alone), strict=True):
                assert_close(ours[row, :, :count], theirs[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(
    "changes", [{}, NO_LAYERS, {"class_demixer": True, "class_mlp": True, "cnn_strides": [(1, 1), (1, 2)]}]
)
def test_training_reaches_every_parameter_and_follows_the_seed(changes, bf16):
    model, audio = SpatialEncoder(EncoderConfig(**SMALL | changes, layer_drop=0)), AUDIO.repeat(2, 1, 3)
    with torch.inference_mode():  # whatever this caches must serve training too
        model(audio)

    def run(seed):
        torch.manual_seed(seed)
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            return model.detect(model(audio, [48_000, 9_000]))

    tracks = run(0)
    assert torch.equal(tracks.activity, run(0).activity) and not torch.equal(tracks.activity, run(1).activity)
    assert tracks.classes.shape == (2, 2, 30, 2) and {part.dtype for part in tracks} == {torch.float32}
    sum(part.sum() for part in tracks).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_large_group_norm_has_pytorchs_gradients():
    torch.manual_seed(0)
    norm, target = GroupNorm(2, 4), torch.randn(2, 4, 300, 64)
    maps = (torch.randn(2, 4, 300, 64) + 1).contiguous(memory_format=torch.channels_last).requires_grad_()
    expected = functional.group_norm(maps.contiguous(), 2, norm.weight, norm.bias)
    ours, theirs = (
        torch.autograd.grad(output, [maps, *norm.parameters()], target) for output in (norm(maps), expected)
    )
    assert_close(ours, theirs, atol=1e-3, rtol=1e-4)


def test_bf16_keeps_fp32_features_and_close_tokens(encoder):
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert_golden(clip_features(AUDIO, encoder.config), "features")
        assert functional.cosine_similarity(encoder(AUDIO).tokens, IO["tokens"], dim=-1).min() > 0.999


def test_silence_gives_finite_tracks(encoder):
    assert all(part.isfinite().all() for part in encoder.detect(encoder(torch.zeros(1, 4, 4_000))))


@pytest.mark.parametrize(
    ("audio", "lengths", "message"),
    [
        (AUDIO[:, :2], None, "4 channels"),
        (AUDIO[0], None, "4 channels"),
        (AUDIO[:0], None, "4 channels"),
        (AUDIO[..., : MIN_SAMPLES - 1], None, "too short"),
        (AUDIO, [100], "too short"),
        (torch.zeros(1, 4, MAX_SAMPLES + 1), None, "too long"),
        (AUDIO / 0, None, "NaN or infinite"),
        (AUDIO.short(), None, "floats"),
        (AUDIO, [16_001], "do not fit"),
        (AUDIO, [8_000, 8_000], "do not fit"),
    ],
)
def test_bad_audio(encoder, audio, lengths, message):
    with pytest.raises(InputError, match=message):
        encoder(audio, lengths)


@pytest.mark.parametrize(
    "name", ["spatial_omni.encoders.beats.so_backbone.SOBackboneConfig", "spatial_beats.SpatialBEATsConfig"]
)
def test_pickled_config(tmp_path, monkeypatch, name):
    module, _, class_name = name.rpartition(".")
    config = type(class_name, (), {"__module__": module})()
    vars(config).update(UPSTREAM)
    with monkeypatch.context() as patch:
        for key in (module, module.partition(".")[0]):
            patch.setitem(sys.modules, key, types.SimpleNamespace(**{class_name: type(config)}))
        file = so_file(tmp_path, config)
    assert_golden(SpatialEncoder.from_checkpoint(file)(AUDIO).tokens, "tokens")


def test_cfg_and_model_layout_without_heads(tmp_path):
    loaded = SpatialEncoder.from_checkpoint(save(tmp_path, {"cfg": UPSTREAM, "model": WEIGHTS}), heads=False)
    assert_golden(loaded(AUDIO).tokens, "tokens")
    assert not loaded.untrained and all(parameter.requires_grad for parameter in loaded.parameters())
    first, second, _ = (layer.self_attn.relative_attention_bias.weight for layer in loaded.encoder.layers)
    assert first is second
    with pytest.raises(InputError, match="heads=False"):
        loaded.detect(loaded(AUDIO))


def test_download_name(golden_file, monkeypatch):
    files = {("dieKarotte/Spatial-Omni", "SO-Encoder/SO-Encoder.pt"): golden_file}
    monkeypatch.setattr(encoder_files, "hub_file", lambda *key: files[key])
    assert_golden(SpatialEncoder.from_checkpoint("so-encoder")(AUDIO).tokens, "tokens")


def test_beats_file(tmp_path, capsys):
    trunk = {
        name: tensor for name, tensor in WEIGHTS.items() if name.startswith(("encoder.", "layer_norm", "post_extract"))
    }
    trunk |= {
        "patch_embedding.weight": WEIGHTS["patch_embedding.proj.weight"],
        "predictor.weight": torch.zeros(527, 32),
    }
    config = dict(list(UPSTREAM.items())[: list(UPSTREAM).index("sample_rate")]) | {"input_patch_size": 16}
    loaded = SpatialEncoder.from_checkpoint(save(tmp_path, {"cfg": config, "model": trunk}))
    assert loaded.untrained and "untrained" in capsys.readouterr().err
    outputs = []
    loaded.encoder.register_forward_hook(lambda _, __, output: outputs.append(output))
    assert loaded(AUDIO).tokens.isfinite().all()
    assert_golden(outputs[0], "trunk_out")
    del trunk["encoder.layers.1.fc1.bias"]
    with pytest.raises(InputError, match="1 missing"):
        SpatialEncoder.from_checkpoint(save(tmp_path, {"cfg": config, "model": trunk}))


def test_our_run(tmp_path):
    model = SpatialEncoder(EncoderConfig(**SMALL)).eval()
    stored = {
        "format_version": 1,
        "encoder_config": model.config.model_dump(mode="json"),
        "model_state_dict": model.state_dict(),
    }
    with pytest.raises(InputError, match=r"best\.ckpt does not exist"):
        SpatialEncoder.from_checkpoint(tmp_path)
    (tmp_path / "checkpoints").mkdir()
    torch.save(stored | {"step": 3}, tmp_path / "checkpoints" / "best.ckpt")
    loaded = SpatialEncoder.from_checkpoint(str(tmp_path))
    assert loaded.config == model.config and torch.equal(loaded(AUDIO).tokens, model(AUDIO).tokens)
    with pytest.raises(InputError, match="Did you mean heads"):
        SpatialEncoder.from_checkpoint(tmp_path, head=False)
    with pytest.raises(InputError, match="format version 2"):
        SpatialEncoder.from_checkpoint(save(tmp_path, stored | {"format_version": 2}))


@pytest.mark.parametrize(
    ("config", "weights", "message"),
    [
        ({}, {"layer_norm.bias": None}, "missing tensors, such as layer_norm.bias"),
        ({}, {"extra.weight": torch.ones(1)}, "unexpected tensors, such as extra.weight"),
        ({}, {"layer_norm.bias": torch.ones(3)}, "misshapen"),
        ({}, {"layer_norm.bias": torch.full((16,), torch.nan)}, "layer_norm.bias has NaN"),
        ({}, {"encoder.layers.1.self_attn.relative_attention_bias.weight": torch.ones(32, 4)}, "shared"),
        ({"bypass_spatial_delta": False}, {}, "bypass_spatial_delta=False"),
        ({"readout_scheme": "mono_ast"}, {}, "readout_scheme"),
        ({"target_token_rate": 2.5}, {}, "target_token_rate"),
        ({"class_head_demixer_heads": 4}, {}, "class_head_demixer_heads"),
        ({"encoder_layers": "many"}, {}, r"encoder\.pt: trunk_layers"),
    ],
)
def test_unfit_checkpoint(tmp_path, config, weights, message):
    weights = {name: tensor for name, tensor in (WEIGHTS | weights).items() if tensor is not None}
    with pytest.raises(InputError, match=message):
        SpatialEncoder.from_checkpoint(so_file(tmp_path, UPSTREAM | config, weights))


@pytest.mark.parametrize("stored", [WEIGHTS, [1], {"cfg": None, "model": WEIGHTS}, {"format_version": 1}])
def test_other_files(tmp_path, stored):
    with pytest.raises(InputError, match="not an encoder checkpoint"):
        SpatialEncoder.from_checkpoint(save(tmp_path, stored))


def test_code_in_a_pickle_is_not_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(InputError, match="asks to run code"):
        SpatialEncoder.from_checkpoint(so_file(tmp_path, Touch()))
    assert not (tmp_path / "ran").exists()


def test_vocabulary(tmp_path, golden_file):
    file = tmp_path / "so_vocab.csv"
    file.write_bytes(b"\xef\xbb\xbfLabel_ID; Final_Label\r\n0;rain, light\r\n;\r\n\r\n1; dog\r\n")
    assert read_vocabulary(file) == ["rain, light", "dog"]
    with pytest.raises(InputError, match="misshapen"):
        SpatialEncoder.from_checkpoint(golden_file, vocabulary=file)
    for text, message in {
        "": "no final_label",
        "label_id,final_label\n1,dog\n0,rain\n": "should be 0",
        "label_id,final_label\n0\n": "line 2",
    }.items():
        file.write_text(text)
        with pytest.raises(InputError, match=message):
            read_vocabulary(file)


@pytest.mark.parametrize(("kind", "layers"), [("mlp_ln", "pre_norm fc1 fc2 post_norm"), ("mlp", "proj.0 proj.2")])
def test_projectors_that_join_nothing(kind, layers):
    projector = build_projector(kind, 8, 6, 5)
    assert set(projector.state_dict()) == {f"{layer}.{part}" for layer in layers.split() for part in ("weight", "bias")}
    assert projector.group == 1 and projector(torch.ones(7, 8)).shape == (7, 5)


@settings(derandomize=True, deadline=None)
@given(st.integers(MIN_SAMPLES, MAX_SAMPLES) | st.integers(4, 400).map(lambda halves: 800 * halves), st.integers(1, 5))
def test_rows_always_fit_their_placeholders(samples, group):
    count = placeholder_count(samples, group)
    assert count == max(1, round(Fraction(samples, 1600 * group)))
    rows = build_projector("pixel_shuffle", 2, 2, 3, group)(torch.ones(token_count(samples), 2))
    assert fit_rows(rows, count).shape == (count, 3)
