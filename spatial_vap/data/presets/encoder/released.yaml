# Spatial-Omni's encoder and recipe, which are the defaults of every setting. Give start_from a BEATs file.
simulation:
  questions_per_scene: 0
