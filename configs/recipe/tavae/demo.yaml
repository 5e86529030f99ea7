# @package _global_
# For `make demo`: the default recipe, at half its width and for fewer epochs.
defaults: [tavae/tuned, _self_]
model:
  embedding_size: 128
  hidden_size: 128
train:
  epochs: 5
  max_tokens: 2400000 # keeps a demo short on a large corpus
eval:
  samples: 8
