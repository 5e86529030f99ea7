# @package _global_
# TA-VAE with a pretrained language model as its decoder. See docs/pretrained.md.
model:
  pretrained: distilbert/distilgpt2
  embedding_size: 128
  encoder_size: 64
  topic_hidden_size: 128
  latent_size: 16
  topics: auto
  flow_depth: 2
  dropout: 0.3
  posterior_uses_z_s: false
  lambda_t: 1.0
  lambda_d: 0.1
  lambda_info: 20.0
  kl_cycles: 1
  kl_ramp: 0.1
  eval_temperature: 0.02
  guide: combined
  lambda_guide: 4.0
  guide_counts: 100.0
  conjugate_topics: true
  free_nats: 2.5
  softmax_words: 3000
  cooldown: 0.6
  prior_proposals: 0.5
  distinctive_words: true
  sampling_temperature: 0.85
  sampling_strength: auto # 0.7 times the mean words in a sentence, and at least 7
  sampling_no_repeat_ngram: 4
  keep_last: true
train:
  epochs: 2
  max_tokens: 20_000_000
  batch_size: 32
  drop_last: false
  learning_rate: 3.0e-3
  weight_decay: 0.01
  decoupled_decay: true
  clip_norm: 5.0
  validation_samples: 2
  validation_logits: 200_000_000
eval:
  samples: 4
  sentences: 500
  max_sentences: 300
