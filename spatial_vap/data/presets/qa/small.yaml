# The small base on a CPU: short clips, a mix rich in azimuths, small batches and high learning rates.
base: small
prompt_layout: plain
lora_dropout: 0.0
simulation:
  scenes: {train: 6000, valid: 60, test: 150}
  scene: {seconds: [2, 3], sources: [1, 2], measured: 0.2}
  test_measured: 0
  questions_per_scene: 4
  tasks:
    estimate_azimuth: 6
    estimate_elevation: 2
    identify_source_by_doa: 1
    identify_source_by_location: 1
    count_sources: 1
    detect_source: 1
    detect_time: 1
measured_scenes: 200
batch_size: 12
max_new_tokens: 48
priming_steps: 300
stage1: {epochs: 1, max_steps: 20, projector_lr: 2.0e-4}
stage2: {epochs: 1, projector_lr: 2.0e-4, lora_lr: 1.0e-3}
stage3: {epochs: 1, max_steps: 150, projector_lr: 1.0e-4, lora_lr: 1.0e-4, beats_lr: 3.0e-5}
