# For hours of calls: upstream's model and optimiser, in more and smaller steps.
event_rule: loose
vap:
  bandwidth_hz: auto
  gain_control: true
  segment_sec: 10
  segment_hop_sec: 5
  batch_size: 16
  max_epochs: 5
