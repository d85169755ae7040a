# For minutes of calls: a smaller, heavily regularised model that hears each call at five speeds, and an event rule that
# finds enough events. Chosen by cross-validation on the sample's training and validation calls.
event_rule: loose
vap:
  bandwidth_hz: auto
  gain_control: true
  temporal: {d_model: 128, n_layers: 2, dropout: 0.3, pos_encoding: rope}
  speeds: [0.8, 0.9, 1.0, 1.1, 1.2]
  noisy_share: 0.8
  feature_dropout: 0.4
  segment_sec: 10
  segment_hop_sec: 0.8
  batch_size: 8
  max_epochs: 1
  validations_per_epoch: 10
  lr: 2.0e-3
  min_lr: 1.0e-5
  weight_decay: 0.3
