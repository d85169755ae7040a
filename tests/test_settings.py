"""Settings, as people type and save them."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spatial_vap
from spatial_vap import InputError, vap_settings
from spatial_vap.core.settings import flatten, merge

keys = st.sampled_from("abc")
trees = st.recursive(st.integers(), lambda inner: st.dictionaries(keys, inner, min_size=1), max_leaves=8)
layers = st.dictionaries(keys, trees)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(layers, layers)
def test_dotted_keys_mean_nested_ones_and_the_later_layer_wins(first, second):
    merged = merge(first, second)
    assert merge(first, dict(flatten(second))) == merged
    assert dict(flatten(second)).items() <= dict(flatten(merged)).items()


CONFIG = "seed: 7\nvap:\n  lr: 3e-4\n  audio_encoder: mel\n"


@pytest.mark.parametrize(
    "text",
    [
        CONFIG.replace("\n", "\r\n"),
        "\ufeff" + CONFIG,
        f"# Mine\n---\n{CONFIG}\n\n",
        "seed: '7'\nvap.lr: 0.0003\nvap.audio_encoder.name: mel",
    ],
)
def test_a_config_reads_the_same_however_it_is_saved(tmp_path, text):
    (tmp_path / "clean.yaml").write_text(CONFIG)
    (tmp_path / "other.yaml").write_bytes(text.encode())
    assert vap_settings(tmp_path / "other.yaml") == vap_settings(tmp_path / "clean.yaml")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (CONFIG.encode("utf-16"), "not UTF-8"),
        (b"", "key: value"),
        (b"vap:\n\tlr: 1", "not valid YAML"),
        (b"vap: 3", "key: value"),
        (b"Seed: 1", "Did you mean seed"),
    ],
)
def test_a_bad_config_names_its_fault(tmp_path, contents, message):
    (tmp_path / "config.yaml").write_bytes(contents)
    with pytest.raises(InputError, match=message):
        vap_settings(tmp_path / "config.yaml")


def test_another_setup_replaces_a_files_architecture(tmp_path):
    (tmp_path / "role.yaml").write_text("vap: {arch: mono, temporal: {n_layers: 6}}")
    assert vap_settings(tmp_path / "role.yaml", setup="speaker").vap == vap_settings(setup="speaker").vap
    assert vap_settings(tmp_path / "role.yaml", setup="role").vap.temporal.n_layers == 6


def test_every_public_name_imports():
    assert [getattr(spatial_vap, name).__name__ for name in spatial_vap.__all__] == spatial_vap.__all__


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "spatial_vap", "qa", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--projector-only" in done.stdout and "torch" not in done.stderr
