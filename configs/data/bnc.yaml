# The British National Corpus in the split of Lau et al. (2017), by sentence as in the TA-VAE paper.
name: bnc
preparation_version: 1
lines: documents
pretokenized: true
min_count: 8
download: # manual download: no hashes are published
  url: the data link in the README of github.com/jhlau/topically-driven-language-model
  folder: bnc
