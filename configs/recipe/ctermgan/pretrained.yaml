# @package _global_
# CTERM-GAN with a pretrained language model as its generator. See docs/pretrained.md.
model:
  pretrained: distilbert/distilgpt2
  sampling_no_repeat_ngram: 4
  cooldown: 0.6
  discriminator_size: 48
  semantic_epochs: auto # 10 up to 20,000 training sentences, and fewer for larger corpora
  semantic_learning_rate: 2.0e-3
  rounds: 50
  generator_updates: 1
  discriminator_updates: 1
  generator_learning_rate: 3.0e-4
  discriminator_learning_rate: 5.0e-4
  beta: 0.3
  inverse_temperature: 30.0
  fake_share: 0.0
  syntax_weight: 0.3
  likelihood_weight: 1.0
train:
  epochs: 2
  max_tokens: 20_000_000
  batch_size: 32
  drop_last: false
  learning_rate: 3.0e-3
  weight_decay: 0.01
  decoupled_decay: true
  clip_norm: 5.0
  validate_every: 500
  validation_samples: 200
  validation_logits: 200_000_000
eval:
  samples: 4
  sentences: 500
  max_sentences: 300
