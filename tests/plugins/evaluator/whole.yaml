_target_: classy.Whole
