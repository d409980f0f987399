# @package hydra
# Replaces Hydra's own output folders. Setting either `dir` has the same effect as setting paths.out.
run:
  dir: ${paths.out}
sweep:
  dir: ${paths.out}
  subdir: points
