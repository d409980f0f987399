_target_: classy.Members
