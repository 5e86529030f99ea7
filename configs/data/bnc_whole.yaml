# BNC as in the CTERM-GAN paper (appendix A): whole documents, truncated to 60 words.
defaults: [bnc, _self_]
name: bnc_whole
lines: whole
max_length: 60
min_count: 2
topic_drop_top: 0.001
topic_min_documents: 100
