# A small encoder that learns from scratch on a CPU, from simulated scenes.
simulation:
  scenes: {train: 8000, valid: 300, test: 600}
  questions_per_scene: 0
  scene: {seconds: [3, 3], sources: [1, 2], measured: 0.25}
  test_measured: 0
encoder:
  mel_bins: 64
  width: 128
  ffn_ratio: 2
  patch_width: 64
  position_kernel: 8
  position_groups: 8
  trunk_layers: 1
  trunk_heads: 4
  trunk_ffn: 256
  buckets: 32
  max_distance: 80
  readout_layers: 0
  cnn_channels: [32, 64, 128, 192]
  cnn_strides: [[2, 2], [2, 2], [2, 2], [1, 2]]
  cnn_keeps_frequency: true
  spatial_width: 128
  spatial_layers: 2
  spatial_gain: 1.0
  fusion_layers: 0
  fusion_heads: 4
  direct_gate_bias: 2.0
  tracks: 3
  track_layers: 0
  time_layers: 1
  decoder_heads: 4
  time_positions: 30
  frame_queries: true
  class_demixer: false
  spatial_demixer: false
  class_mlp: false
  dropout: 0.0
  layer_drop: 0.0
  spec_augment: false
recipe:
  epochs: 11
  batch_size: 16
  crop_sec: 3
  lr: 2.0e-3
  trunk_lr_scale: 1
  class_head_lr_scale: 1
  trained_trunk_layers: null
  warmup_epochs: 0.4
  min_lr_ratio: 0.02
  weight_decay: 0.2
  ema: 0.995
  ema_from_epoch: 1
  spatial_from_epoch: 0
  spatial_ramp_epochs: 0
  class_rest_epochs: 0
  loss: {activity_bce: 2.0, direction: 2.0, chord: 2.5, distance: 0.3}
