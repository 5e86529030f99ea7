# The tables of the TA-VAE paper. On each corpus, every configuration that its tables need is
# trained once per seed. See docs/studies.md.
title: TA-VAE
quotes: tavae # the paper whose published values the report quotes
data: [apnews, imdb, bnc, ptb, yelp15, clinc150]
seeds: 3
settings: # apply to every run; the command line overrides them
  model: tavae
  recipe: paper
corpus_settings: # per corpus; they apply only to runs with the recipe above
  bnc: {train.epochs: 100}

# Model variants: a label for the report, and settings. These settings override the command line, so
# that it cannot undo an ablation. A configuration that sets a recipe is skipped if the command line
# also sets one.
configurations:
  full: {label: TA-VAE}
  default: {label: "TA-VAE, default recipe", recipe: default}
  topics_10: {label: "TA-VAE, 10 topics", model.topics: 10}
  topics_30: {label: "TA-VAE, 30 topics", model.topics: 30}
  no_discriminator: {label: "TA-VAE, no discriminator", model.lambda_d: 0}
  no_info: {label: "TA-VAE, no information term", model.lambda_info: 0}
  free_z_s: {label: "TA-VAE, λ_S = 0", model.lambda_s: 0, model.keep_last: true}
  flow_0: {label: "TA-VAE, no flow", model.flow_depth: 0}
  flow_5: {label: "TA-VAE, flow 5", model.flow_depth: 5}
  flow_5_no_discriminator:
    {label: "TA-VAE, flow 5, no discriminator", model.flow_depth: 5, model.lambda_d: 0}
  flow_5_no_info:
    {label: "TA-VAE, flow 5, no information term", model.flow_depth: 5, model.lambda_info: 0}
  flow_20: {label: "TA-VAE, flow 20", model.flow_depth: 20}
  flow_20_no_discriminator:
    {label: "TA-VAE, flow 20, no discriminator", model.flow_depth: 20, model.lambda_d: 0}
  flow_20_no_info:
    {label: "TA-VAE, flow 20, no information term", model.flow_depth: 20, model.lambda_info: 0}
  lstm_lm: {label: LSTM language model, model: lstm_lm, model.latent_size: 0, model.topics: 0}
  lstm_vae: {label: LSTM VAE, model: lstm_vae, model.topics: 0, model.flow_depth: 0}
  flow_vae: {label: VAE with the flow, model: flow_vae, model.topics: 0}
  lda: {label: LDA, model: lda}
  lda_10: {label: "LDA, 10 topics", model: lda, model.topics: 10}
  lda_30: {label: "LDA, 30 topics", model: lda, model.topics: 30}

showcase: [full, default, lstm_lm, lstm_vae, lda] # the report shows their curves, topics (Table 7) and samples

# rows lists configurations. data restricts a table to some corpora. plot names the setting to plot
# the metrics against, or is `rows` to compare the rows.
tables:
  table_1:
    title: Table 1. Perplexity
    note: >-
      PPL is a true likelihood. The paper reports reconstruction PPL, which is conditioned on latents
      inferred from the scored sentence. With λ_S = 0, no KL term limits the information in z_s, so
      reconstruction PPL falls and PPL rises. That row uses the last weights, because validation would
      select a checkpoint from before this happens.
    data: &four [apnews, imdb, bnc, ptb, clinc150]
    rows: [lstm_lm, lstm_vae, flow_vae, full, free_z_s, default]
    metrics: [ppl, ppl_reconstruction]
  table_2:
    title: Table 2. Depth of the flow
    data: [imdb, ptb, clinc150]
    rows: [flow_0, flow_5, full, flow_20]
    metrics: [ppl, ppl_reconstruction]
    plot: model.flow_depth
  table_3a:
    title: Table 3a. Test-BLEU
    data: *four
    rows: &bleu_rows [lstm_vae, flow_vae, topics_10, topics_30, full, no_discriminator, default]
    metrics: [bleu_2, bleu_3, bleu_4]
  table_3b:
    title: Table 3b. BLEU-F1
    data: *four
    rows: *bleu_rows
    metrics: [bleu_f1_2, bleu_f1_3, bleu_f1_4]
  table_4:
    title: Table 4. Topic coherence
    note: Coverage is the fraction of a topic's word pairs that occur together in a document. The default recipe has 10 topics.
    rows: [lda, full, no_discriminator, no_info, lda_10, default]
    metrics: [npmi, npmi_coverage, c_v, topic_diversity]
  table_5:
    title: Table 5. Document topic entropy
    note: The maximum is log(topic count). A model that assigns uniform topic weights to every document reaches it.
    data: *four
    rows: [lda_10, topics_10, lda_30, topics_30, lda, full, no_discriminator, no_info, flow_0]
    metrics: [topic_entropy]
  table_6:
    title: Table 6. Classification from the latents
    note: Posterior means can predict the label even if the decoder ignores the latents, so also check the KL terms.
    data: [yelp15, clinc150]
    rows: [lstm_vae, lda, topics_10, topics_30, full, no_discriminator, no_info, default]
    metrics: [latent_accuracy_t, latent_accuracy_s, latent_accuracy, latent_accuracy_majority]
  table_15:
    title: Table 15. Perplexity and KL
    data: *four
    rows:
      [flow_5, flow_5_no_discriminator, flow_5_no_info, full, no_discriminator, no_info,
       flow_20, flow_20_no_discriminator, flow_20_no_info]
    metrics: [ppl, ppl_reconstruction, kl_s, kl_t]
  table_16a:
    title: Table 16a. Test-BLEU in full
    data: *four
    rows: &all_bleu_rows
      [lstm_vae, flow_vae, topics_10, topics_30, full, no_discriminator,
       flow_5, flow_5_no_discriminator, flow_20, flow_20_no_discriminator]
    metrics: [bleu_2, bleu_3, bleu_4, bleu_5]
  table_16b:
    title: Table 16b. Self-BLEU in full
    data: *four
    rows: *all_bleu_rows
    metrics: [self_bleu_2, self_bleu_3, self_bleu_4, self_bleu_5]
  table_16c:
    title: Table 16c. BLEU-F1 in full
    data: *four
    rows: *all_bleu_rows
    metrics: [bleu_f1_2, bleu_f1_3, bleu_f1_4, bleu_f1_5]
  control:
    title: Control, and the ablations
    note: Not in the paper. Steering needs labels, and its chance level is 1 / (matched topic count). That of topic recovery is 1 / (topic count).
    rows: [full, no_discriminator, no_info, default]
    metrics: [steering, topic_recovery, topic_kl, topic_kl_shuffled]
    plot: rows
  latents:
    title: Information in z_s
    note: Not in the paper.
    data: *four
    rows: [lstm_vae, flow_vae, full, free_z_s, default]
    metrics: [kl_s, mi_s, active_units, reconstruction_chrf, shuffled_chrf]
