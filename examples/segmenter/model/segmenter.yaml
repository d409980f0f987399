_target_: segmenter.Segmenter
checkpoint: ???
