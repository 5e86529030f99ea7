# Baseline: an LSTM language model whose initial state is computed from the condition.
defaults: [ctermgan, _self_]
name: conditioned_lstm
family: ctermgan
core: lstm
condition_layer: affine
semantic_epochs: 0
rounds: 0
