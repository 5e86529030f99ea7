# @package _global_
# The default recipe. docs/ctermgan.md explains how it differs from the paper's.
model:
  embedding_size: 128
  head_size: 128
  dropout: 0.35
  cooldown: 0.6
  discriminator_size: 48
  semantic_epochs: auto # 10 up to 20,000 training sentences, and fewer for larger corpora
  semantic_learning_rate: 2.0e-3
  rounds: 200
  generator_updates: 2
  discriminator_updates: 1
  generator_learning_rate: 2.0e-4
  discriminator_learning_rate: 5.0e-4
  beta: 0.3
  inverse_temperature: 30.0
  fake_share: 0.0
  syntax_weight: 0.3
  likelihood_weight: 1.0
train:
  epochs: auto # 21 up to 10,000 training sentences, and fewer for larger corpora
  batch_size: 64
  drop_last: false
  learning_rate: 4.0e-3
  weight_decay: 0.0
  clip_norm: 5.0
  validation_samples: 1000
eval:
  samples: 16
