# The recipe of MuVAP's vap-role-cpc release, in upstream's own keys. Give the corpus with --corpus.
checkpoint_dir: runs
vap:
  arch: mono
  audio_encoder: {name: cpc, frame_hz: 25}
  projection_window: {mode: role_relative, frame_hz: 25, bin_sec: [1.4, 0.6, 0.6, 1.4], num_hist_bins: 2}
  temporal: {d_model: 256, m_ff: 3, n_heads: 4, n_layers: 4, dropout: 0.1, activation: GELU, pos_encoding: alibi}
  source: npy
  swap_channels: false
  batch_size: 64
  accumulate_grad_batches: 1
  max_epochs: 5
  lr: 1.0e-3
  min_lr: 1.0e-4
  warmup_ratio: 0.1
  weight_decay: 0.01
  gradient_clip_val: 1.0
  precision: bf16-mixed
  matmul_precision: high
  num_workers: 16
  checkpoint_monitor: val/loss
  checkpoint_mode: min
