accelerator: cpu
devices: 1
name: encoder
runs: .
seed: 42
data: scenes
simulation:
  out: null
  seed: 0
  scenes:
    train: 8000
    valid: 300
    test: 600
  scene:
    seconds:
    - 3.0
    - 3.0
    sources:
    - 1
    - 2
    moving: 0.3
    measured: 0.25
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
  test_measured: 0.0
  questions_per_scene: 0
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
start_from: null
encoder:
  mel_bins: 32
  width: 8
  ffn_ratio: 2
  pad_to_seconds: null
  patch_width: 8
  position_kernel: 8
  position_groups: 2
  trunk_layers: 1
  trunk_heads: 2
  trunk_ffn: 8
  buckets: 32
  max_distance: 80
  readout_layers: 0
  cnn_channels:
  - 4
  - 4
  - 4
  - 4
  cnn_strides:
  - - 2
    - 2
  - - 2
    - 2
  - - 2
    - 2
  - - 1
    - 2
  cnn_keeps_frequency: true
  spatial_width: 8
  spatial_layers: 1
  spatial_heads: 2
  spatial_gain: 1.0
  fusion_layers: 0
  fusion_heads: 2
  cross_gate_bias: -2.0
  direct_gate_bias: 2.0
  tracks: 3
  track_layers: 0
  time_layers: 1
  decoder_heads: 2
  time_positions: 30
  frame_queries: true
  class_demixer: false
  spatial_demixer: false
  class_mlp: false
  dropout: 0.1
  layer_drop: 0.0
  spec_augment: false
recipe:
  epochs: 3
  max_steps: null
  batch_size: 1
  crop_sec: 3.0
  lr: 0.002
  trunk_lr_scale: 1.0
  class_head_lr_scale: 1.0
  trained_trunk_layers: null
  weight_decay: 0.2
  warmup_epochs: 0.4
  min_lr_ratio: 0.02
  ema: 0.995
  ema_from_epoch: 1.0
  spatial_from_epoch: 0.0
  spatial_ramp_epochs: 0.0
  class_rest_epochs: 0.0
  rotate: true
  loss:
    activity_bce: 2.0
    direction: 2.0
    chord: 2.5
    distance: 0.3
    class_weights: {}
    class_groups: []
  precision: 32-true
