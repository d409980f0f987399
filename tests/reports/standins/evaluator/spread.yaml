_target_: standins.Spread
