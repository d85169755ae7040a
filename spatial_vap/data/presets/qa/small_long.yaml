# Takes a finished default run further: all 21 tasks on up to three sources, then stage 3.
# Give it that run as resume_checkpoint_path.
start_stage: 2
end_stage: 3
resume_model_only: true
batch_size: 24
stage2: {max_steps: 600, projector_lr: 3.0e-4, lora_lr: 7.0e-4}
simulation:
  seed: 1
  scenes: {train: 2400, valid: 30, test: 200}
  scene: {seconds: [3, 3], sources: [1, 3], measured: 0.1}
  questions_per_scene: 8
  tasks:
    detect_source: 1
    detect_time: 1
    count_sources: 1
    classify_motion: 1
    estimate_azimuth: 1
    estimate_elevation: 1
    estimate_distance: 1
    distance_category: 1
    elevation_category: 1
    identify_source_by_doa: 1
    identify_source_by_location: 1
    onset_from_location: 1
    speech_content: 1
    compare_azimuth: 1
    compare_distance: 1
    compare_elevation: 1
    same_azimuth: 1
    relative_left_right: 1
    relative_position: 1
    spatial_temporal: 1
    multi_hop: 1
