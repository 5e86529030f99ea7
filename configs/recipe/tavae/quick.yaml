# @package _global_
# For debugging: a small version of the paper's model, for a few steps.
model:
  embedding_size: 64
  hidden_size: 64
  topic_hidden_size: 64
  latent_size: 8
  topics: 10
  flow_depth: 2
  kl_cycles: 1
train:
  epochs: 20
  max_steps: 300
  batch_size: 32
  learning_rate: 3.0e-3
  weight_decay: 1.0e-5
  clip_norm: 5.0
  validate_every: 100
  validation_samples: 2
  checkpoint_every: 100
  log_every: 10
eval:
  samples: 5
  sentences: 200
