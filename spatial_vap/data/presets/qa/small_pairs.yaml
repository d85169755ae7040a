# The first half of the longer recipe: like the default, but with two sources in half of the scenes.
simulation:
  scenes: {train: 6000}
  scene: {seconds: [2, 3], lone: 0}
  questions_per_scene: 4
  tasks:
    estimate_azimuth: 6
    estimate_elevation: 2
    identify_source_by_doa: 1
    identify_source_by_location: 1
    count_sources: 1
    detect_source: 1
    detect_time: 1
