# Baseline: a VAE with TA-VAE's sequence latent z_s, but no flow and no topics.
defaults: [tavae, _self_]
name: lstm_vae
family: tavae
topics: 0
flow_depth: 0
