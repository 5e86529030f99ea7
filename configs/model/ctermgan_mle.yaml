# Baseline: CTERM-GAN's generator without the adversarial phase. It shares CTERM-GAN's pretraining.
defaults: [ctermgan, _self_]
name: ctermgan_mle
family: ctermgan
rounds: 0
