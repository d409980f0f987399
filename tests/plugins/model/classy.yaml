_target_: classy.Classy
