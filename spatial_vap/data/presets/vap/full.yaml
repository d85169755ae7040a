# Upstream's schedule and event rule, for corpora of hundreds of hours.
event_rule: upstream
vap:
  bandwidth_hz: auto
  gain_control: true
  segment_sec: 30
  segment_hop_sec: 20
  batch_size: 64
  max_epochs: 5
