# TA-VAE with the paper's sizes and loss weights. docs/tavae.md explains the model.
name: tavae
family: tavae
embedding_size: 200
hidden_size: 300 # the decoder LSTM, and each direction of the encoder LSTM
topic_hidden_size: 200 # the hidden layer of the topic encoder
latent_size: 32 # the dimension of the sequence latent z_s; 0 removes it
topics: 50 # the dimension of the topic latent z_t; 0 removes it, and auto depends on the guide
flow_depth: 10 # the number of Householder reflections; 0 gives a diagonal Gaussian
dropout: 0.2
posterior_uses_z_s: true # true is q(z_t | x, z_s), as in eq. 3; false is q(z_t | x)

lambda_s: 1.0 # the weight of the KL of z_s
lambda_t: 3.0 # the weight of the KL of z_t
lambda_bow: 1.0 # the weight of the bag-of-words reconstruction
lambda_d: 0.3 # the weight of the discriminator term
lambda_info: 500.0 # the weight of the information term (MMD)
kl_cycles: 4 # KL annealing cycles; 0 keeps both KL terms at full weight
kl_ramp: 0.5 # the fraction of each cycle over which the KL weight rises from 0 to 1

discriminator_input: reconstruction # or prior, for sentences sampled from the prior (eq. 7 as printed)
temperature: 0.02 # the Gumbel-softmax temperature in training
eval_temperature: 1.0 # the same in validation
mmd_bandwidth: 0.5 # the Gaussian kernel's bandwidth; the corners of the simplex are 1.41 apart
keep_last: false # true keeps the last weights instead of those with the best validation ppl

# Additions to the paper, all disabled here. recipe=tuned enables them; see docs/tavae.md.
guide: none # the source of target topic weights: none, clusters, encoder, combined, labels or words
seed_words: null # for guide=words, as in "travel: flight hotel; food: recipe cook"
guide_encoder: sentence-transformers/all-MiniLM-L6-v2 # for guide=encoder or combined: a Hugging Face name or a directory
lambda_guide: 1.0 # the weight of the guide's loss term
guide_counts: 0.0 # pseudo-counts of the guide's weights that training adds to the posterior of z_t
guide_sharpness: 10.0 # the inverse temperature of the softmax over cluster similarities
conjugate_topics: false # true makes the posterior of z_t its prior plus the evidence from the words
topic_bias: false # true lets z_t shift the output logits, through a gate
free_nats: 0.0 # the KL of z_s is penalized only when its batch mean exceeds this
encoder_size: null # each direction of the encoder LSTM; null is hidden_size
tied_embeddings: false # true shares the input and output embeddings
softmax_words: null # words in the sampled softmax of a training step; null is the full softmax
cooldown: 0.0 # the last fraction of the run, over which the learning rate decays to 0
prior_proposals: 0.0 # the fraction of ppl's importance samples that draw z_t from its prior
distinctive_words: false # true lists each topic's most distinctive words, false its most probable
sampling_temperature: 1.0 # the default temperature for generation
sampling_strength: 0.0 # the default guidance strength for generation; auto depends on the sentence length
sampling_no_repeat_ngram: 0 # by default, no sequence of this many generated tokens repeats; 0 is off

# A pretrained decoder, which recipe=pretrained enables. See docs/pretrained.md.
pretrained: null # a Hugging Face causal language model, by Hub id or directory
lora_rank: 16 # the rank of its LoRA adapters; 0 trains all of its weights instead
pretrained_learning_rate_scale: 0.03 # multiplies the learning rate of its weights, if lora_rank is 0
prefix_tokens: 3 # the tokens that describe a topic to it: the topic's name, then its distinctive words
