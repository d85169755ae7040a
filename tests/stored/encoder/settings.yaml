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
  heads: true
  classes:
  - class_0
  - class_1
  - class_2
  - class_3
  - class_4
  - class_5
  - class_6
  - class_7
  - class_8
  - class_9
  - class_10
  - class_11
  - class_12
  - class_13
  - class_14
  - class_15
  - class_16
  - class_17
  - class_18
  - class_19
  - class_20
  - class_21
  - class_22
  - class_23
  - class_24
  - class_25
  - class_26
  - class_27
  - class_28
  - class_29
  - class_30
  - class_31
  - class_32
  - class_33
  - class_34
  - class_35
  - class_36
  - class_37
  - class_38
  - class_39
  - class_40
  - class_41
  - class_42
  - class_43
  - class_44
  - class_45
  - class_46
  - class_47
  - class_48
  - class_49
  - class_50
  - class_51
  - class_52
  - class_53
  - class_54
  - class_55
  - class_56
  - class_57
  - class_58
  - class_59
  - class_60
  - class_61
  - class_62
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
