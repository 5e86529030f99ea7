# The default settings. Every key here and in the subdirectories can be set on the command line,
# as in train.epochs=5.
defaults:
  - _self_
  - model: tavae
  - data: coco
  - strategy: auto
  # A placeholder for Hydra. recipe=NAME selects recipe/<family>/NAME.yaml: by default tuned if it
  # exists, else paper.
  - recipe: tavae/paper

seed: 0
output: runs # the directory for runs, sweeps, prepared corpora and reports
ranks: null # the number of processes; null is 1, or the number that torchrun or srun started
device: auto # auto, cpu or cuda

# The settings of every strategy. Those of DeepSpeed are in strategy/deepspeed.yaml.
strategy:
  gradient_checkpointing: false # true saves memory by recomputing a pretrained decoder's blocks

# How the corpus is read and prepared. See docs/data.md.
data:
  name: null # null uses the name of the file or directory
  path: null # your own file or directory
  shipped: false # true for a corpus that is included in the package
  download: null # the URL and file hashes of a named corpus
  cache: null # the directory for prepared corpora and downloads; null is <output>/corpora
  exclude: [] # glob patterns of files in the directory to skip, such as unsup,urls_*
  encoding: null # null detects the encoding
  lines: auto # the layout of a text file: whole, labelled, documents, paragraphs or file; see docs/data.md
  delimiter: null # the string between a table's cells, or tab; null detects it
  quote: auto # the quotes around a table's cells: double, single or none
  header: null # whether the table has a header row; null detects it
  sheet: null # the sheet to read, if a workbook has several
  text: auto # a table's text column, by name or by number starting at 1
  label: auto # the label column, in the same way; null ignores labels
  split: auto # the column of split names, in the same way; null ignores the splits in columns and file names
  multi_label: error # for a text with several labels: first keeps the first, and combine makes each combination a class
  preparation_version: 2 # of the rules for tokenizing and splitting; the named corpora use 1
  lowercase: true
  pretokenized: false # true splits on spaces only
  max_length: 80 # in words; longer sentences are truncated
  split_long: false # true divides a longer text into sentences instead; data.path= defaults to true
  min_count: 2 # words with fewer training occurrences become <unk>
  max_words: 40000 # the maximum vocabulary size
  valid_share: 0.1 # the fraction taken from the training split if the corpus lacks this split
  test_share: 0.1
  split_seed: 0
  language: en # the stop word list, such as de or ja; data.path= defaults to auto
  stopwords: null # a file of words to exclude from topics, instead of the language's list
  topic_min_documents: null # documents that a topic word must occur in; null is training sentences / 3,000, from 2 to 100
  topic_drop_top: 0.0003 # the most frequent fraction of the vocabulary, which is excluded from topics
  glove: null # a GloVe text file whose dimension equals model.embedding_size

# Recipes override most of these.
train:
  epochs: 20 # auto depends on the number of training sentences; see docs/tavae.md and docs/ctermgan.md
  batch_size: 32 # the global batch size, over all ranks and micro-batches
  drop_last: true # true drops each epoch's partial batch; false fills it up with other sentences
  accumulation: 1 # micro-batches per batch; more use less memory
  precision: fp32 # or bf16, for the large matrix multiplications of a training step
  learning_rate: 1.0e-3
  weight_decay: 0.0
  decoupled_decay: false # false is Adam, true is AdamW
  clip_norm: 5.0 # the maximum gradient norm
  validation_samples: 5 # importance samples for TA-VAE, generated sentences for CTERM-GAN
  validation_logits: null # validation's perplexity uses as many sentences as fit in this many logits; null is all
  max_steps: null # the maximum length of each phase
  max_tokens: null # the same, in training tokens
  validate_every: null # in steps; null is once per epoch for TA-VAE, and 4 or 8 times per phase for CTERM-GAN
  checkpoint_every: 500 # in steps
  log_every: 20 # in steps

# The final evaluation. See docs/metrics.md.
eval:
  samples: 50 # latent or condition samples for ppl; auto is up to 50, and fewer on a large corpus
  sentences: 1000 # sentences to generate, reconstruct and transfer; a tenth as many per topic
  max_sentences: null # the maximum number of sentences per split for ppl; null is all
  fluency: null # a causal language model that scores the samples, by Hub id or directory, as in openai-community/gpt2

# What a sweep maximizes: a product of five factors on the validation split. See docs/sweeps.md.
objective:
  rungs: [] # fractions of training at which the objective is measured, as in 0.25,1; a sweep sets them
  sentences: 1000 # validation sentences, and generated sentences, to measure it on
  judge: auto # the classifier for control: labels or topics (LDA); auto is labels if the model trains on them
  likelihood: 1.0 # this and the next four keys are the factors' exponents
  bleu: 0.0
  diversity: 1.0
  control: 1.0
  latent: 1.0
