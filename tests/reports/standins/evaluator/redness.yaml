_target_: standins.Redness
