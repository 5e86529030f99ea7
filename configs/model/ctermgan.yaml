# CTERM-GAN with the paper's sizes and loss weights. docs/ctermgan.md explains the model.
name: ctermgan
family: ctermgan
condition: auto # labels, topics or none; auto is labels if the corpus has at least two, else topics
topics: 10 # the number of LDA topics; auto selects 5, 10, 15, 20 or 30 by C_v coherence
condition_layer: attention # the paper's f_theta: attention or affine
core: memory # memory (relational memory), or lstm, whose state is as large as all slots together
embedding_size: 32 # for words and for the condition
slots: 2 # memory slots
heads: 1 # attention heads; 2 gives the paper's "1024 cells"
head_size: 256
dropout: 0.0 # applies only to likelihood training
discriminator_size: 64 # the embedding size; the convolutions are 2 and 4 times as wide
sampling_strength: 0.0 # the default guidance strength for generation; auto depends on the sentence length
sampling_no_repeat_ngram: 0 # by default, no sequence of this many generated tokens repeats; 0 is off

# A pretrained decoder, which recipe=pretrained enables. See docs/pretrained.md.
pretrained: null # a Hugging Face causal language model, by Hub id or directory
lora_rank: 16 # the rank of its LoRA adapters; 0 trains all of its weights instead
pretrained_learning_rate_scale: 0.03 # multiplies the learning rate of its weights, if lora_rank is 0
prefix_tokens: 3 # the tokens that describe a topic to it: the topic's name, then its distinctive words

# Pretraining. The generator phase uses train.epochs and train.learning_rate.
cooldown: 0.0 # the last fraction of a phase, over which the generator's learning rate decays to 0
semantic_epochs: 300 # or auto, which depends on the number of training sentences
semantic_learning_rate: 1.0e-4

# Limits that the selected weights and sampling temperature must meet on validation.
min_distinct: 0.7 # the minimum fraction of distinct sentences among 100 samples for one label
max_copied: 0.3 # the maximum fraction of samples that are training sentences
self_bleu_margin: 0.14 # the maximum excess of self-BLEU-4 over that of real sentences

# The adversarial phase. Runs that differ only in the keys below share their pretraining.
rounds: 5000
generator_updates: 2 # per round
discriminator_updates: 3 # per round
generator_learning_rate: 1.0e-4
discriminator_learning_rate: 1.0e-4
beta: 0.1 # the weight of the semantic discriminator's terms
inverse_temperature: 1000.0 # the Gumbel-softmax's final inverse temperature; it starts at 1
fake_share: 0.5 # the loss weight of generated semantic negatives; mismatched real pairs get 1 - fake_share
syntax_weight: 1.0 # the weight of the syntax discriminator in the generator's loss
likelihood_weight: 0.0 # the weight of the negative log-likelihood in the generator's loss
