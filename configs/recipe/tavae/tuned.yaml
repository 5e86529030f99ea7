# @package _global_
# The default recipe, tuned for topic control. docs/tavae.md explains each change.
model:
  embedding_size: 256
  hidden_size: 256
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
  guide: clusters
  lambda_guide: 4.0
  guide_counts: 4.0
  conjugate_topics: true
  topic_bias: true
  free_nats: 2.5
  tied_embeddings: true
  softmax_words: 3000
  cooldown: 0.6
  prior_proposals: 0.5
  distinctive_words: true
  sampling_temperature: 0.9
train:
  epochs: auto # 8 up to 50,000 training sentences, and fewer for larger corpora
  batch_size: 64
  drop_last: false
  learning_rate: 5.0e-3
  weight_decay: 0.1
  decoupled_decay: true
  clip_norm: 5.0
  validation_samples: 4
  validation_logits: 400_000_000
eval:
  samples: auto
  max_sentences: 5000
