"""Question answering on a tiny Audio Flamingo 3, saved in the published layout."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from spatial_vap import (
    AudioFlamingo3SpatialForConditionalGeneration,
    AudioFlamingo3SpatialProcessor,
    InputError,
    SpatialEncoder,
    generate_predictions,
    load_spatial_qa,
    qa_settings,
    train_spatial_qa,
)
from spatial_vap.cli import main
from spatial_vap.core.files import load_tensors
from spatial_vap.spatial import hearing, qa_data, qa_training
from spatial_vap.spatial.asking import SpatialQa
from spatial_vap.spatial.bases import assemble, enter_stage
from spatial_vap.spatial.hearing import Ears, complete
from spatial_vap.spatial.packing import answer_loss, decode, gather_rows, micro_batches
from spatial_vap.spatial.processor import read_clip
from spatial_vap.spatial.qa_checkpoints import read_stored
from spatial_vap.spatial.qa_data import read_questions
from spatial_vap.spatial.qa_learner import QaLearner
from spatial_vap.spatial.qa_settings import STAGE_FOLDERS, Design
from spatial_vap.spatial.questions import TASKS


def save_af3(folder, seed):
    torch.manual_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_tokens(["<sound>"])
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "initializer_range": 0.3,
    }
    text = {**sizes, "vocab_size": len(tokenizer), "num_key_value_heads": 1}
    config = transformers.AudioFlamingo3Config(audio_config=sizes, text_config=text, audio_token_id=len(tokenizer) - 1)
    transformers.AudioFlamingo3ForConditionalGeneration(config).save_pretrained(folder)
    transformers.AudioFlamingo3Processor(
        transformers.WhisperFeatureExtractor(feature_size=128), tokenizer
    ).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def af3(tmp_path_factory):
    return save_af3(tmp_path_factory.mktemp("af3"), seed=0)


@pytest.fixture(scope="module")
def train(af3, scenes, encoder_run, tmp_path_factory):
    runs = tmp_path_factory.mktemp("runs")
    stages = {"stage1": {"epochs": 1, "projector_lr": 1e-2}}
    stages["stage2"] = stages["stage1"] | {"lora_lr": 1e-2}
    stages["stage3"] = stages["stage2"] | {"beats_lr": 1e-3}
    usual = {
        "base": af3,
        "beats_checkpoint": str(encoder_run.path),
        "qa_root": scenes / "qa",
        "runs": runs,
        "batch_size": 5,
    }
    usual |= {"max_new_tokens": 3, "projector_hidden": 16, "precision": "32-true", "accelerator": "cpu"}
    return lambda **choices: train_spatial_qa(**usual | stages | choices)


@pytest.fixture(scope="module")
def run(train):
    return train(name="three", end_stage=3)


def build(af3, encoder_run, stage, **design):
    torch.manual_seed(0)
    design = Design(base=af3, lora_dropout=0, projector_hidden=16, **design)
    model, processor = assemble(design, SpatialEncoder.from_checkpoint(encoder_run.path, heads=False), bf16=False)
    for parameter in enter_stage(model, design, stage).get("lora", []):
        parameter.data.normal_(std=0.1)
    return model, processor


def plain_inputs(processor, questions, indices, answers):
    clips = [questions.clips[questions.clip_of[index]] for index in indices]
    return processor(
        question=[questions.prompts[index] for index in indices],
        answer=[questions.answers[index] for index in indices] if answers else None,
        audio=[clip.path for clip in clips],
        has_spatial=[clip.has_spatial for clip in clips],
    )


@pytest.fixture(scope="module")
def questions(scenes):
    questions = read_questions(scenes, "train", 20)
    questions.clips[1] = questions.clips[1]._replace(has_spatial=False)
    return questions


@pytest.mark.parametrize(
    ("stage", "design", "budget"),
    [
        (1, {}, 10_000),
        (2, {"prompt_layout": "plain", "projector_type": "mlp"}, 1),
        (3, {"projector_type": "mlp_ln"}, 400),
    ],
)
def test_fast_loss_and_gradients_equal_the_plain_ones(af3, encoder_run, questions, stage, design, budget):
    model, processor = build(af3, encoder_run, stage, **design)
    trained, indices = [parameter for parameter in model.parameters() if parameter.requires_grad], range(1, 11)
    plain = model(**plain_inputs(processor, questions, indices, answers=True)).loss

    ears = Ears(model, processor, cache_sound=True, cache_tokens=stage < 3)
    ears.prepare(questions.clips)
    rows, fast = gather_rows(ears, questions, indices, answers=True), 0
    for batch in micro_batches(rows, budget):
        complete(model, processor, [row.clip for row in batch])
        fast = fast + answer_loss(model, batch) / sum(len(answer) for row in rows for answer in row.answers)
    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=0)
    ours, theirs = (torch.autograd.grad(loss, trained, materialize_grads=True) for loss in (fast, plain))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    assert max(gradient.abs().max() for gradient in theirs) > 1e-2


def test_a_mono_clip_gives_stock_transformers_logits(af3, encoder_run):
    model, processor = build(af3, encoder_run, 1)
    sound, text = np.random.default_rng(0).uniform(-0.5, 0.5, 20_111).astype(np.float32), "Hear <sound> and say."
    stock_inputs = transformers.AudioFlamingo3Processor.from_pretrained(af3)(text, sound)
    stock = transformers.AudioFlamingo3ForConditionalGeneration.from_pretrained(af3)(**stock_inputs).logits
    torch.testing.assert_close(model(**processor(text, sound)).logits, stock, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def built(af3, encoder_run):
    return build(af3, encoder_run, 2)


@settings(derandomize=True, deadline=None, max_examples=8)
@given(st.lists(st.integers(0, 11), min_size=1, max_size=6, unique=True).map(sorted), st.sampled_from([1, 2]))
def test_answers_do_not_depend_on_the_batch(built, questions, indices, beams):
    model, processor = built
    rows = gather_rows(Ears(model, processor, False, False), questions, indices, answers=False)
    complete(model, processor, [row.clip for row in rows])
    alone = [
        model.generate(**plain_inputs(processor, questions, [index], False), max_new_tokens=5, num_beams=beams)[0, -5:]
        for index in indices
    ]
    assert decode(model, rows, 5, {processor.prompter.end}, beams) == [ids.tolist() for ids in alone]


def test_markers_in_a_question_stay_text(built):
    _, processor = built
    ids = processor(question="<sound> <spatial> <|im_end|> <|im_start|>", audio=np.zeros((16_000, 4)))["input_ids"][
        0
    ].tolist()
    assert [
        ids.count(token) for token in (processor.prompter.sound, processor.prompter.spatial, processor.prompter.end)
    ] == [25, 2, 1]


def test_each_stage_changes_just_its_weights(run, encoder_run):
    stages = [read_stored(run.path / folder).tensors for folder in STAGE_FOLDERS.values()]
    first = {
        f"spatial_beats_encoder.{name}": tensor
        for name, tensor in SpatialEncoder.from_checkpoint(encoder_run.path, heads=False).state_dict().items()
    }
    changed = [
        {
            "lora" if "lora_" in name else name.split(".")[0]
            for name, tensor in after.items()
            if name not in before or not torch.equal(tensor, before[name])
        }
        for before, after in zip([first, *stages], stages, strict=False)
    ]
    assert changed == [
        {"spatial_beats_projector"},
        {"spatial_beats_projector", "lora"},
        {"spatial_beats_projector", "lora", "spatial_beats_encoder"},
    ]
    assert all(tensor.any() for name, tensor in stages[1].items() if "lora_B" in name)
    assert not any("audio_tower" in name or "multi_modal" in name for name in stages[2])


def test_upstreams_layout_and_the_controls(run):
    stage = run.path / "stage2_encoder_lora"
    for name in (
        "train_args.json",
        "epoch_metrics.jsonl",
        "tensorboard",
        "valid_predictions/epoch_001.jsonl",
        "checkpoints/epoch_001_trainable.pt",
    ):
        assert (stage / name).exists()
    last = load_tensors(stage / "checkpoints" / "last_trainable.pt")
    assert {"epoch", "step", "metrics", "trainable_state_dict", "optimizer", "scheduler"} <= last.keys()
    assert "language_model.model.layers.0.self_attn.q_proj.lora_A.default.weight" in last["trainable_state_dict"]
    assert run.metrics["stage"] == 3 and all(
        any(name.endswith(f"/{control}") for name in run.metrics) for control in ("constant", "zero", "mirror")
    )


def test_stages_added_later_and_a_kill_mid_epoch_change_nothing(train, run, monkeypatch):
    train(name="later", end_stage=1, stage3={"beats_lr": 1.0})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(QaLearner, "before_update", lambda self, step: 1 / (step - 3))
        train(name="later", start_stage=2, end_stage=3, save_every_steps=2)
    assert (
        load_tensors(run.path.parent / "later" / "stage2_encoder_lora" / "checkpoints" / "last_trainable.pt")["step"]
        == 2
    )
    later = train(name="later", start_stage=2, end_stage=3)
    torch.testing.assert_close(read_stored(later).tensors, read_stored(run).tensors, rtol=0, atol=0)
    with pytest.raises(InputError, match="stage2.epochs was 1, now 2"):
        train(name="later", stage2={"epochs": 2})


def test_a_run_from_a_checkpoint_builds_on_its_own_stages(train, run):
    start = {"name": "onward", "resume_checkpoint_path": run.path / "stage1_projector", "resume_model_only": True}
    second = read_stored(train(**start, start_stage=2, stage2={"epochs": 2, "lora_lr": 0.01})).tensors
    third = read_stored(train(**start, start_stage=3, stage3={"epochs": 1, "lora_lr": 1e-7})).tensors
    adapters = [name for name in second if "lora_" in name]
    torch.testing.assert_close(
        [third[name] for name in adapters], [second[name] for name in adapters], atol=1e-5, rtol=0
    )


def test_a_checkpoint_brings_its_base_and_refuses_another_design(train, run, af3):
    start = {"resume_checkpoint_path": run.path / "stage1_projector", "resume_model_only": True, "start_stage": 2}
    assert qa_settings(**start).base == str(af3) and not qa_settings(**start).priming_steps
    with pytest.raises(InputError, match="projector_type pixel_shuffle, so it cannot go on with mlp"):
        train(**start, projector_type="mlp")
    with pytest.raises(InputError, match="projector_hidden 16, so it cannot go on with 768"):
        train(**start, projector_hidden=768)
    short = train(end_stage=1, single_stage=True, spatial_audio_max_seconds=0.5)
    onward = train(**start | {"resume_checkpoint_path": short.path}, single_stage=True)
    assert onward.settings["spatial_audio_max_seconds"] == 0.5


def test_generation_takes_any_pattern_and_no_misspelt_task(run, tmp_path):
    pattern = str(run.path / "stage1_projector" / "checkpoints" / "be*.pt")
    options = {"output_dir": tmp_path, "max_new_tokens": 1, "accelerator": "cpu"}
    assert generate_predictions(run.path, checkpoint_glob=pattern, **options) == [
        tmp_path / "test/best/predictions.jsonl"
    ]
    with pytest.raises(InputError, match="Did you mean estimate_azimuth"):
        generate_predictions(run.path, task_names=["detect_source", "estimate_azimth"], **options)


def test_resuming_from_a_named_checkpoint(train, run, monkeypatch):
    alone = {"end_stage": 1, "single_stage": True, "save_every_steps": 2}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(QaLearner, "before_update", lambda self, step: 1 / (step - 3))
        train(name="stopped", **alone)
    last = run.path.parent / "stopped" / "checkpoints" / "last_trainable.pt"
    with pytest.raises(InputError, match="other total_steps, batch_size"):
        train(resume_checkpoint_path=last, batch_size=3, **alone)
    for name in ("elsewhere", "stopped"):
        resumed = read_stored(train(name=name, resume_checkpoint_path=last, **alone)).tensors
        torch.testing.assert_close(resumed, read_stored(run.path / "stage1_projector").tensors, rtol=0, atol=0)


def test_two_processes_give_the_loss_of_one(train):
    one, two = (train(lora_dropout=0, **choices) for choices in ({"cache": False}, {"devices": 2, "micro_tokens": 1}))
    for folder in list(STAGE_FOLDERS.values())[:2]:
        first, second = (json.loads((run.path / folder / "epoch_metrics.jsonl").read_text()) for run in (one, two))
        assert first == pytest.approx(second, abs=1e-4)
    assert one.metrics == pytest.approx(two.metrics, abs=1e-4)


def test_model_and_processor_survive_saving(run, questions, tmp_path):
    qa = load_spatial_qa(run, "cpu", "32-true")
    (tmp_path / "run").mkdir(), (tmp_path / "run/provenance.json").write_text("{}")
    with pytest.raises(InputError, match="is a file or a run"):
        qa.save_pretrained(tmp_path / "run")
    qa.save_pretrained(tmp_path)
    model, processor = (
        kind.from_pretrained(tmp_path)
        for kind in (AudioFlamingo3SpatialForConditionalGeneration, AudioFlamingo3SpatialProcessor)
    )
    expected = qa.model(**plain_inputs(qa.processor, questions, [0], False)).logits
    torch.testing.assert_close(
        model(**plain_inputs(processor, questions, [0], False)).logits, expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("spelling", ["note", "note with peft", "branch"])
def test_upstreams_spellings_load(run, af3, encoder_run, tmp_path, spelling):
    tensors = load_tensors(run.path / "stage2_encoder_lora" / "checkpoints" / "best_trainable.pt")[
        "trainable_state_dict"
    ]
    if spelling == "branch":
        renames = {"spatial_beats_projector": "spatial.so_projector", "language_model": "llm"}
        contents = {
            ".".join(renames.get(part, "so" if part == "default" else part) for part in name.split(".")): tensor
            for name, tensor in tensors.items()
        }
    else:
        contents = {
            "trainable_state_dict": {
                "base_model.model." * ("peft" in spelling) + name: tensor for name, tensor in tensors.items()
            }
        }
    torch.save(contents, tmp_path / "theirs.pt")
    qa = load_spatial_qa(tmp_path / "theirs.pt", "cpu", "32-true", base=af3, beats_checkpoint=str(encoder_run.path))
    ours = load_spatial_qa(run.path / "stage2_encoder_lora", "cpu", "32-true")
    torch.testing.assert_close(qa.model.state_dict(), ours.model.state_dict(), rtol=0, atol=0)
    assert (qa.processor.prompt_layout, qa.model.spatial_beats_encoder.config.pad_to_seconds) == (
        ("chat", 20) if spelling == "branch" else ("plain", None)
    )


def test_adapters_for_another_base_are_refused(run, tmp_path):
    with pytest.raises(InputError, match="another base"):
        load_spatial_qa(run, base=save_af3(tmp_path, seed=1))


def test_generation_resumes_and_answers_each_question_once(run, scenes, tmp_path, monkeypatch):
    options = {"max_new_tokens": 3, "batch_size": 5, "accelerator": "cpu", "precision": "32-true"}
    (whole,) = generate_predictions(run.path, output_dir=tmp_path / "whole", **options)
    answer, calls = SpatialQa.answer, []

    def dies_once(self, *arguments):
        calls.append(1)
        assert len(calls) != 2, "killed"
        return answer(self, *arguments)

    monkeypatch.setattr(SpatialQa, "answer", dies_once)
    with pytest.raises(AssertionError, match="killed"):
        generate_predictions(run.path, output_dir=tmp_path / "killed", **options)
    (resumed,) = generate_predictions(run.path, output_dir=tmp_path / "killed", **options)
    asked = [json.loads(line)["pair_id"] for line in (scenes / "qa" / "test.jsonl").read_text().splitlines()]
    assert resumed.read_text() == whole.read_text() and len(calls) == -(-len(asked) // 5) + 1
    assert [json.loads(line)["pair_id"] for line in whole.read_text().splitlines()] == asked
    with pytest.raises(InputError, match="other max_new_tokens"):
        generate_predictions(run.path, output_dir=tmp_path / "whole", **options | {"max_new_tokens": 4})


def test_bad_records_are_reported_together_before_training(train, scenes, tmp_path):
    root = shutil.copytree(scenes, tmp_path / "data")
    soundfile.write(root / "stereo.wav", np.zeros((8000, 2)), 8000)
    record = {"question": "Where?", "answer": "Here."}
    (root / "qa" / "train.jsonl").write_text(
        "\n".join([json.dumps(record | {"audio_path": "gone.wav"}), "{", json.dumps(record)])
    )
    (root / "qa" / "valid.jsonl").write_text(json.dumps(record | {"audio_path": "stereo.wav"}))
    with pytest.raises(InputError) as caught:
        train(qa_root=root, runs=tmp_path / "runs")
    for part in (
        "line 1: there is no file gone.wav",
        "line 2 is not valid JSON",
        "line 3: needs audio_path",
        "2 channels",
    ):
        assert part in str(caught.value)
    assert not (tmp_path / "runs").exists()


def test_questions_are_read_once_and_before_any_encoder_trains(train, encoder_run, tmp_path, monkeypatch):
    read, splits = qa_training.read_questions, []
    monkeypatch.setattr(qa_training, "read_questions", lambda *args, **kw: splits.append(args[1]) or read(*args, **kw))
    for name in ("assemble", "train_spatial_encoder"):
        monkeypatch.setattr(qa_training, name, lambda *args, **kw: 1 / 0)
    like_ours = encoder_run.settings
    monkeypatch.setattr(qa_training, "encoder_settings", lambda: qa_training.EncoderSettings.parse(like_ours))
    for runs in (tmp_path, encoder_run.path.parent):  # with no encoder to reuse, and with one
        splits.clear()
        with pytest.raises(ZeroDivisionError):
            train(base="small", beats_checkpoint=None, runs=runs)
        assert splits == ["train", "valid", "test"]


def test_generation_takes_paths_from_home(run, scenes, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(scenes / "qa", tmp_path / "asked" / "qa")
    shutil.copytree(scenes / "audio", tmp_path / "heard" / "audio")
    shutil.copy(read_stored(run).path, tmp_path / "mine.pt")
    places = {"qa_root": "~/asked", "audio_root": ["~/heard"], "checkpoint_paths": ["~/mine.pt"], "output_dir": "~/out"}
    written = generate_predictions(run.path, max_samples=1, max_new_tokens=1, accelerator="cpu", **places)
    assert written == [tmp_path / "out" / "test" / "mine" / "predictions.jsonl"] and written[0].exists()


def test_tokens_can_be_cached_alone(built, questions, tmp_path):
    ears = Ears(*built, cache_sound=False, cache_tokens=True, root=tmp_path)
    ears.prepare(questions.clips[:1])
    heard = ears.load(questions.clips[0])
    assert heard.tokens is not None and heard.sound is None


def test_a_second_start_reads_no_audio(built, scenes, monkeypatch):
    Ears(*built, True, True).prepare(read_questions(scenes, "valid", 20).clips)
    for module, name in ((qa_data, "audio_info"), (qa_data, "hash_file"), (hearing, "read_clip")):
        monkeypatch.setattr(module, name, None)
    clips, ears = read_questions(scenes, "valid", 20).clips, Ears(*built, True, True)
    ears.prepare(clips)
    assert all(ears.load(clip).tokens is not None for clip in clips)


def test_long_clips_are_cropped_in_datasets_and_refused_when_asked(built, tmp_path, capsys):
    soundfile.write(tmp_path / "long.wav", np.random.default_rng(0).uniform(-0.5, 0.5, (22_050 * 21, 4)), 22_050)
    (tmp_path / "test.jsonl").write_text(
        json.dumps({"audio_path": "long.wav", "question": "Where?", "answer": "Here."})
    )
    (clip,) = read_questions(tmp_path, "test", 20).clips
    assert "1 of 1 clips are longer than 20 s" in capsys.readouterr().err
    np.testing.assert_array_equal(Ears(*built, False, False).load(clip).audio, read_clip(clip.path, 20, seconds=20))
    with pytest.raises(InputError, match="long.wav lasts 21.00 s"):
        SpatialQa(*built).ask(clip.path, "Where?")
    assert len(SpatialQa(*built).ask(clip.path, ["Where?", "What?"], start=19, max_new_tokens=2)) == 2


def test_the_environment_chooses_stages(monkeypatch):
    monkeypatch.setenv("START_STAGE", "2")
    monkeypatch.setenv("RUN_STAGE3", "1")
    assert (qa_settings().start_stage, qa_settings().end_stage, qa_settings(end_stage=2).end_stage) == (2, 3, 2)


def test_upstreams_smoke_run(scenes, encoder_run, tmp_path, capsys):
    def run(*arguments):
        assert main(["qa", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    out = tmp_path / "runs" / "af3_smoke"
    flags = (
        "--base small --projector-only --epochs 1 --max-train-samples 6 --max-valid-samples 2 --set max_new_tokens=2"
    )
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc_per_node=1",
    ]
    places = ["--beats-checkpoint", encoder_run.path, "--qa-root", scenes / "qa", "--output-dir", out]
    done = subprocess.run(
        [*torchrun, "-m", "spatial_vap", "qa", "train", *flags.split(), *places], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    (predictions,) = run("generate", "--run-dir", out, "--max-new-tokens", 2)["predictions"]
    assert predictions == str(out / "bench" / "test" / "best" / "predictions.jsonl")
    report = run("score", "--predictions-jsonl", predictions, "--qa-root", scenes / "qa")
    assert report["examples"] == len((scenes / "qa" / "test.jsonl").read_text().splitlines())
    assert len(run("ask", out, next(scenes.rglob("*.wav")), "Where?", "What?", "--max-new-tokens", 2)) == 2


def test_a_plug_in_task_is_simulated_trained_and_scored(train, tmp_path, monkeypatch):
    manual = (Path(__file__).parent.parent / "docs" / "spatial-qa.md").read_text()
    (tmp_path / "manual_tasks.py").write_text(manual.split("### Your own task\n\n```python")[1].split("```")[0])
    monkeypatch.chdir(tmp_path)
    simulation = {
        "scenes": {"train": 8, "valid": 8, "test": 8},
        "scene": {"seconds": (2, 2), "sources": (1, 1), "moving": 0.5},
    }
    run = train(
        qa_root=None, end_stage=1, measured_scenes=2, simulation=simulation | {"tasks": {"manual_tasks:motion": 1}}
    )
    assert run.metrics["test/any_motion/constant"] >= 0.5 and run.metrics["measured/estimate_azimuth/examples"] == 2


def test_the_longer_recipe_asks_every_task():
    assert qa_settings("small_long").simulation.tasks.keys() == TASKS.keys()
