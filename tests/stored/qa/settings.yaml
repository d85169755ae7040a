accelerator: cpu
devices: 1
name: qa
runs: .
seed: 1234
base: base
prompt_layout: chat
spatial_audio_max_seconds: 20.0
projector_type: pixel_shuffle
projector_hidden: 8
projector_group: 4
lora_rank: 2
lora_alpha: 32
lora_dropout: 0.05
lora_targets:
- q_proj
- k_proj
- v_proj
- o_proj
beats_checkpoint: encoder
qa_root: scenes/qa
audio_root: []
simulation:
  out: null
  seed: 0
  scenes:
    train: 200
    valid: 25
    test: 25
  scene:
    seconds:
    - 3.0
    - 8.0
    sources:
    - 1
    - 4
    moving: 0.3
    measured: 0.2
    snr_db:
    - 15.0
    - 40.0
    rooms: 200
    rt60:
    - 0.15
    - 0.8
    elevation_deg:
    - -60.0
    - 60.0
    distance_m:
    - 0.5
    - 4.0
    variety: true
    sounds: null
    responses: null
  test_measured: null
  questions_per_scene: 5
  tasks:
    detect_source: 1.0
    detect_time: 1.0
    count_sources: 1.0
    classify_motion: 1.0
    estimate_azimuth: 1.0
    estimate_elevation: 1.0
    estimate_distance: 1.0
    distance_category: 1.0
    elevation_category: 1.0
    identify_source_by_doa: 1.0
    identify_source_by_location: 1.0
    onset_from_location: 1.0
    speech_content: 1.0
    compare_azimuth: 1.0
    compare_distance: 1.0
    compare_elevation: 1.0
    same_azimuth: 1.0
    relative_left_right: 1.0
    relative_position: 1.0
    spatial_temporal: 1.0
    multi_hop: 1.0
measured_scenes: 300
max_train_samples: null
max_valid_samples: null
max_test_samples: 3000
max_new_tokens: 6
start_stage: 1
end_stage: 2
priming_steps: 0
stage1:
  epochs: 1
  max_steps: null
  projector_lr: 0.01
stage2:
  epochs: 1
  max_steps: null
  projector_lr: 0.01
  lora_lr: 0.01
stage3:
  epochs: 3
  max_steps: null
  projector_lr: 1.0e-06
  lora_lr: 3.0e-05
  beats_lr: 1.0e-06
single_stage: false
resume_checkpoint_path: null
resume_model_only: false
batch_size: 2
grad_accum_steps: 1
weight_decay: 0.01
warmup_ratio: 0.03
precision: 32-true
cache: true
micro_tokens: null
gradient_checkpointing: false
compile: auto
save_every_steps: 1000
