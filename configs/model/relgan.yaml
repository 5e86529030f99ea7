# Baseline: CTERM-GAN's generator and syntax discriminator, without a condition.
defaults: [ctermgan, _self_]
name: relgan
family: ctermgan
condition: none
