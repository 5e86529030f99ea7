# Customer Reviews (Hu and Liu 2004): sentences of at most 15 tokens, negative or positive.
name: cr
preparation_version: 1
lines: whole
shipped: true
pretokenized: true
