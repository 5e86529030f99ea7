# Baseline: a VAE with TA-VAE's sequence latent z_s and its Householder flow, but no topics.
defaults: [tavae, _self_]
name: flow_vae
family: tavae
topics: 0
