_target_: standins.Cheat
root: ${dataset.root}
