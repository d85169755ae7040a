# The recipe of MuVAP's vap-speaker-mono-mimi release, in upstream's own keys. Give the corpus with --corpus.
checkpoint_dir: runs
vap:
  arch: anchored
  audio_encoder: {name: mimi, tap: encoder}
  projection_window: {mode: speaker_based, frame_hz: 25, bin_sec: [0.2, 0.4, 0.6, 0.8], num_hist_bins: 0}
  temporal: {d_model: 256, m_ff: 3, n_heads: 4, n_layers: 1, dropout: 0.1, activation: GELU, pos_encoding: alibi}
  cross: {d_model: 256, m_ff: 3, n_heads: 4, n_layers: 3, dropout: 0.1, activation: GELU, pos_encoding: alibi}
  source: raw
  swap_channels: true
  batch_size: 32
  accumulate_grad_batches: 2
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
