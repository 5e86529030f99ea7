# IMDB reviews (Maas et al. 2011) in the split of Lau et al. (2017), by sentence.
name: imdb
preparation_version: 1
lines: documents
pretokenized: true
download: # manual download: no hashes are published
  url: the data link in the README of github.com/jhlau/topically-driven-language-model
  folder: imdb
