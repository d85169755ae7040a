# For minutes or hours of calls: many small steps on overlapping segments, and an event rule that finds enough events.
event_rule: loose
vap:
  segment_sec: 10
  segment_hop_sec: 0.4
  batch_size: 8
  max_epochs: 1
  max_steps: 5000
  validations_per_epoch: 10
