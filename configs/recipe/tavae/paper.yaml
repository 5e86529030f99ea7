# @package _global_
# The paper's setup (A.3.2). The paper also uses pretrained embeddings: add data.glove=FILE.
train:
  epochs: 80
  batch_size: 32
  learning_rate: 1.0e-4
  weight_decay: 1.0e-5
  clip_norm: 5.0
  validation_samples: 5
eval:
  samples: 50
