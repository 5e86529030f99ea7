# APNEWS as in the CTERM-GAN paper (appendix A): whole documents, truncated to 60 words.
defaults: [apnews, _self_]
name: apnews_whole
lines: whole
max_length: 60
topic_drop_top: 0.001
topic_min_documents: 100
