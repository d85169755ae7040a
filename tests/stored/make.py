"""Write the stored runs with whichever spatial_vap is imported: `python make.py FOLDER KIND...`. See README.md."""

import json
import os
import shutil
import sys
from pathlib import Path

import soundfile

import spatial_vap as sv
from spatial_vap.core.files import sample_data

CPU = {"runs": Path(), "accelerator": "cpu"}
VAP = {"vap.temporal": {"d_model": 8, "n_layers": 1, "n_heads": 2}, "vap.speeds": [1], "vap.segment_sec": 4}
VAP |= {"vap.batch_size": 2, "vap.max_steps": 6, "vap.validations_per_epoch": 2, "vap.lr": 1e-2}
VAP |= {"vap.precision": "32-true"}
ENCODER = dict.fromkeys(["width", "patch_width", "trunk_ffn", "spatial_width"], 8)
ENCODER |= dict.fromkeys(["position_groups", "trunk_heads", "spatial_heads", "fusion_heads", "decoder_heads"], 2)
ENCODER |= {"mel_bins": 32, "cnn_channels": [4, 4, 4, 4], "spatial_layers": 1, "dropout": 0.1}
CLIP = "scenes/audio/test/foa_test_0_000000.wav"


def copy_calls(folder):
    """The shortest sample call of each split."""
    for split in ("train", "val", "test"):
        (folder / split).mkdir(parents=True, exist_ok=True)
        audio = min((sample_data("harper_valley") / split).glob("*.flac"), key=lambda path: soundfile.info(path).frames)
        for suffix in (".flac", ".rttm"):
            shutil.copy(audio.with_suffix(suffix), folder / split / f"{split}{suffix}")


def turns(run):
    """p_future for 8 s of the test call. For a room, its two talkers sit to the left and in front."""
    samples, rate = soundfile.read("calls/test/test.flac", frames=64_000, dtype="float32")
    samples = samples @ [[1, 1, 0, 0], [1, 0, 0, 1]] if Path(run).name == "room" else samples
    return sv.load_vap(run).predict(samples, rate).p_future[::4].round(6).tolist()


def tokens(run):
    """The encoder's tokens for the test scene."""
    import torch

    field = torch.from_numpy(soundfile.read(CLIP, dtype="float32")[0].T)
    with torch.no_grad():
        return (
            sv.SpatialEncoder.from_checkpoint(run)
            .eval()(field[None], [field.shape[1]])[0][0]
            .double()
            .round(decimals=6)
            .tolist()
        )


def scenes():
    counts, scene = {"train": 2, "valid": 1, "test": 1}, {"seconds": (0.8, 0.8), "sources": (1, 1), "rooms": 1}
    sv.simulate(out="scenes", scenes=counts, questions_per_scene=3, scene=scene)


def base():
    """An Audio Flamingo 3 with random weights, which spells byte by byte."""
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    vocabulary = {letter: index for index, letter in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))}
    words = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    words.pre_tokenizer, words.decoder = tokenizers.pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
    words.add_special_tokens(["<|im_start|>", "<|im_end|>", "<sound>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<|im_end|>", pad_token="<|im_end|>"
    )
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"initializer_range": 0.3}
    text = {**sizes, "vocab_size": len(tokenizer), "num_key_value_heads": 1}
    config = transformers.AudioFlamingo3Config(audio_config=sizes, text_config=text, audio_token_id=len(tokenizer) - 1)
    transformers.AudioFlamingo3ForConditionalGeneration(config).save_pretrained("base")
    features = transformers.WhisperFeatureExtractor(feature_size=128)
    transformers.AudioFlamingo3Processor(features, tokenizer).save_pretrained("base")


def vap():
    sv.train_vap(name="vap", frontend="mel", corpus="calls", overrides=VAP, **CPU)
    return turns("vap")


def encoder():
    recipe = {"epochs": 3, "batch_size": 1, "precision": "32-true"}
    sv.train_spatial_encoder(name="encoder", data="scenes", overrides={"encoder": ENCODER, "recipe": recipe}, **CPU)
    return tokens("encoder")


def qa():
    stage = {"epochs": 1, "projector_lr": 1e-2}
    sizes = {"batch_size": 2, "max_new_tokens": 6, "projector_hidden": 8, "lora_rank": 2, "precision": "32-true"}
    parts = {"base": "base", "beats_checkpoint": "encoder", "qa_root": "scenes/qa"}
    sv.train_spatial_qa(name="qa", stage1=stage, stage2=stage | {"lora_lr": 1e-2}, **sizes, **parts, **CPU)


def room():
    sv.train_vap(name="room", setup="room", frontend="mel", corpus="calls", overrides=VAP, **CPU)
    return turns("room")


def folds():
    sv.cross_validate("folds", folds=3, frontend="mel", corpus="calls", overrides=VAP, **CPU)


def tidy():
    """Drop what no test reads, and the name of this folder."""
    shutil.rmtree("calls")
    for pattern in (".lock", "events.out.*", "epoch_*.pt", "last_trainable.pt", "last.ckpt"):
        for path in Path().rglob(pattern):
            if path != Path("vap/checkpoints/last.ckpt"):
                path.unlink()
    for path in Path().rglob("*.json"):
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    copy_calls(Path("calls"))
    for kind in sys.argv[2:]:
        if expected := globals()[kind]():
            Path(f"{kind}.expected.json").write_text(json.dumps(expected) + "\n")
    tidy()
