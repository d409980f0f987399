_target_: classy.ClassyPipeline
