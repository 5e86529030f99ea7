# @package _global_
# The paper's setup (appendix D), with the authors' optimizer settings.
train:
  epochs: 150
  batch_size: 64
  learning_rate: 1.0e-2
  weight_decay: 0.0
  clip_norm: 5.0
  validate_every: 250
  validation_samples: 1000
eval:
  samples: 16
