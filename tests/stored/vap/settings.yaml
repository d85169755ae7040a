accelerator: cpu
devices: 1
name: vap
runs: .
seed: 42
corpus: calls
cache: true
compile: auto
event_rule: loose
vap:
  arch: mono
  audio_encoder:
    name: mel
    frame_hz: null
  projection_window:
    mode: role_relative
    frame_hz: 25.0
    bin_sec: null
    num_hist_bins: null
    threshold: 0.5
    cut_center_frame: false
  temporal:
    d_model: 8
    m_ff: 3
    n_heads: 2
    n_layers: 1
    dropout: 0.3
    activation: GELU
    causal: true
    pos_encoding: alibi
    ffn: mlp
    norm: layer
    max_frames: 4096
    window_sec: 10.0
  cross: null
  segment_sec: 4.0
  segment_hop_sec: 0.8
  swap_channels: false
  speeds:
  - 1.0
  feature_dropout: 0.4
  batch_size: 2
  accumulate_grad_batches: 1
  max_epochs: 1
  max_steps: 6
  validations_per_epoch: 2
  lr: 0.01
  min_lr: 1.0e-05
  warmup_ratio: 0.1
  weight_decay: 0.3
  gradient_clip_val: 1.0
  precision: 32-true
  num_workers: null
