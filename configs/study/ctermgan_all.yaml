# The tables and plots of the CTERM-GAN paper. tavae_all.yaml explains the keys.
title: CTERM-GAN
quotes: ctermgan
data: [coco, emnlp_news, apnews_whole, bnc_whole, cr, mr, clinc150]
seeds: 3
settings:
  model: ctermgan
  recipe: paper

configurations:
  full: {label: CTERM-GAN}
  default: {label: "CTERM-GAN, default recipe", recipe: default}
  likelihood_only: {label: "CTERM-GAN, likelihood only", model: ctermgan_mle, model.rounds: 0}
  conditioned_lstm:
    {label: Conditioned LSTM, model: conditioned_lstm, model.rounds: 0, model.semantic_epochs: 0}
  relgan: {label: RelGAN, model: relgan, model.condition: none}
  beta_0: {label: "β = 0", model.beta: 0}
  beta_0.03: {label: "β = 0.03", model.beta: 0.03}
  beta_0.1: {label: "β = 0.1", model.beta: 0.1}
  beta_0.3: {label: "β = 0.3", model.beta: 0.3}
  beta_1: {label: "β = 1", model.beta: 1}
  lda_5: {label: "LDA, 5 topics", model: lda, model.topics: 5}
  lda_10: {label: "LDA, 10 topics", model: lda, model.topics: 10}
  lda_15: {label: "LDA, 15 topics", model: lda, model.topics: 15}
  lda_20: {label: "LDA, 20 topics", model: lda, model.topics: 20}
  lda_30: {label: "LDA, 30 topics", model: lda, model.topics: 30}

showcase: [full, default, likelihood_only, conditioned_lstm, relgan]

tables:
  table_2:
    title: Table 2. Topic conditioning
    note: >-
      A lower sampling temperature raises BLEU, so compare it together with self-BLEU. If a model
      ignores its condition, its topic KL equals the shuffled topic KL.
    data: [coco, emnlp_news, apnews_whole, bnc_whole]
    rows: &models [conditioned_lstm, relgan, likelihood_only, full, default]
    metrics: [bleu_2, bleu_4, self_bleu_4, topic_kl, topic_kl_shuffled, temperature]
  table_3:
    title: Table 3. Label conditioning
    data: [cr, mr, clinc150]
    rows: *models
    metrics: [label_accuracy, real_label_accuracy, novelty, diversity, distinct, copied, temperature]
  figure_2:
    title: Figure 2. The weight β of the semantic discriminator
    data: [coco]
    rows: [beta_0, beta_0.03, beta_0.1, beta_0.3, beta_1]
    metrics: [bleu_2, self_bleu_4, topic_kl]
    plot: model.beta
  figure_3:
    title: Figure 3. LDA's coherence by its number of topics
    data: [coco, emnlp_news]
    rows: [lda_5, lda_10, lda_15, lda_20, lda_30]
    metrics: [c_v]
    plot: model.topics
