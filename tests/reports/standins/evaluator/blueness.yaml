_target_: standins.Blueness
