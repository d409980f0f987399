# @package hydra
# In place of Hydra's own folders. Either `dir`, once it is set, stands for paths.out.
run:
  dir: ${paths.out}
sweep:
  dir: ${paths.out}
  subdir: points
