# @package _global_
# For debugging: a small model, and a few steps of every phase.
model:
  head_size: 32
  discriminator_size: 16
  semantic_epochs: 20
  semantic_learning_rate: 3.0e-3
  rounds: 10
train:
  epochs: 20
  max_steps: 200
  batch_size: 32
  learning_rate: 1.0e-2
  weight_decay: 0.0
  clip_norm: 5.0
  validate_every: 100
  validation_samples: 200
  checkpoint_every: 100
  log_every: 10
eval:
  samples: 4
  sentences: 200
