# Baseline: gensim's LDA, fitted on the topic words of each document. It ignores train.*.
name: lda
family: lda
topics: 50
passes: 20
