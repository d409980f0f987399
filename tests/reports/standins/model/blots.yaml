_target_: standins.Blots
takes: prompt
