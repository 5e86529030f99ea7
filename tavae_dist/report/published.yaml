# Values quoted from the papers. Each table has the name of a table in the paper's study, and:
#   data, metrics: the corpora and the metrics of its columns.
#   rows: for each model, all metrics on the first corpus, then on the second, and so on. ~ is a
#     missing value. A row name is a configuration of the study, or else a published baseline that
#     the study does not train.
#   caveats: why values are not comparable with the measured ones. A key is "<row> <corpus>",
#     "<row> <metric>", "<corpus>" or "<metric>", and the first of these that matches is used.
tavae:
  # Table 9, with PTB's validation and test sizes corrected.
  corpora:
    apnews: {train: 50000, valid: 2000, test: 2000, length: 21.4, vocabulary: 22760, topic_vocabulary: 7498}
    imdb: {train: 75000, valid: 12500, test: 12500, length: 22.5, vocabulary: 27764, topic_vocabulary: 5829}
    bnc: {train: 15000, valid: 1000, test: 1000, length: 22.6, vocabulary: 22154, topic_vocabulary: 7700}
    ptb: {train: 42000, valid: 3400, test: 3800, length: 24.8, vocabulary: 9733, topic_vocabulary: 4498}
    yelp15: {train: 74000, valid: 7400, test: 7400, length: 75.3, vocabulary: 20004, topic_vocabulary: 7575}
  # Table 7: 9 of 50 topics, selected by the authors.
  topics:
    apnews:
      - gay marriage anti ruling congress
      - iraq soldier syria troops forces
      - 57-year 19-year collision 21-year tractor
      - plane crashed miles wildfire engine
      - tea gop nomination democrat challenger
      - rain rains snow unemployment storms
      - deputies deputy commissioners maricopa patrol
      - mark staff clinton lead elections
      - museum art festival music zoo
  tables:
    table_1:
      data: [apnews, imdb, bnc, ptb]
      metrics: [ppl, ppl_reconstruction]
      caveats:
        full ppl_reconstruction: &no_kl_penalty The authors' code applies no KL penalty to z_s, which corresponds to λ_S = 0 here.
        lstm_vae apnews: The paper's Table 15 reports 71.60 for the same model.
        lstm_vae ptb: The paper's Table 15 reports 79.8 for the same model.
      rows:
        lstm_lm: [64.13, ~, 72.14, ~, 102.89, ~, 116.2, ~]
        LSTM+LDA: [57.05, ~, 69.58, ~, 96.42, ~, ~, ~]
        Topic-RNN: [56.77, ~, 68.74, ~, 94.66, ~, 97.3, ~]
        TDLM: [53.00, ~, 63.67, ~, 87.42, ~, ~, ~]
        lstm_vae: [75.89, ~, 86.16, ~, 105.10, ~, 96.0, ~]
        flow_vae: [71.60, ~, 83.67, ~, 104.82, ~, ~, ~]
        TCNLM: [52.75, ~, 63.98, ~, 87.98, ~, ~, ~]
        TGVAE: [48.73, ~, 57.11, ~, 87.86, ~, ~, ~]
        DVAE: [~, ~, ~, ~, ~, ~, 33.4, ~]
        TATGM: [47.23, ~, 52.01, ~, 80.78, ~, ~, ~]
        rGBN-RNN: [42.71, ~, 51.36, ~, 79.13, ~, ~, ~]
        VRTM: [47.78, ~, 51.08, ~, 86.33, ~, 55.82, ~]
        iVAE: [~, ~, ~, ~, ~, ~, 53.44, ~]
        APo-VAE: [~, ~, ~, ~, ~, ~, 53.02, ~]
        full: [~, 36.35, ~, 36.53, ~, 76.34, ~, 27.25]
        free_z_s: [~, 36.35, ~, 36.53, ~, 76.34, ~, 27.25]
    table_2:
      data: [imdb, ptb]
      metrics: [ppl_reconstruction]
      caveats:
        flow_5 ppl_reconstruction: *no_kl_penalty
        full ppl_reconstruction: *no_kl_penalty
        flow_20 ppl_reconstruction: *no_kl_penalty
      rows:
        flow_0: [52.01, 49.06]
        flow_5: [37.48, 27.40]
        full: [36.53, 27.25]
        flow_20: [35.75, 26.94]
    # Tables 3 and 16. Table 16's BLEU-5 is illegible in our copy of the paper. Self-BLEU and
    # BLEU-F1 values that contradict eq. 9 are omitted.
    table_16a: &bleu
      data: [apnews, imdb, bnc, ptb]
      metrics: [bleu_2, bleu_3, bleu_4]
      caveats:
        bleu_2: &references The authors' code uses the first 500 references, and the authors do not state the number of samples.
        bleu_3: *references
        bleu_4: *references
      rows:
        lstm_vae: [0.564, 0.278, 0.192, 0.597, 0.315, 0.219, 0.479, 0.266, 0.169, 0.5215, 0.3633, 0.2642]
        flow_vae: [0.570, 0.279, 0.195, 0.610, 0.322, 0.221, 0.483, 0.270, 0.169, 0.5565, 0.3616, 0.2529]
        "TGVAE, 10 topics": [0.584, 0.327, 0.202, 0.621, 0.357, 0.223, 0.518, 0.283, 0.173, ~, ~, ~]
        "TGVAE, 30 topics": [0.627, 0.335, 0.207, 0.655, 0.369, 0.243, 0.528, 0.291, 0.182, ~, ~, ~]
        "TGVAE, 50 topics": [0.629, 0.340, 0.210, 0.652, 0.372, 0.239, 0.535, 0.290, 0.188, ~, ~, ~]
        topics_10: [0.6512, 0.3862, 0.2358, 0.7202, 0.4505, 0.2470, 0.6997, 0.5947, 0.4934, 0.6824, 0.4847, 0.3564]
        topics_30: [0.6434, 0.3776, 0.2374, 0.7037, 0.4347, 0.2566, 0.6791, 0.5473, 0.4502, 0.6705, 0.4779, 0.3438]
        full: [0.6757, 0.3983, 0.2432, 0.7542, 0.4753, 0.2755, 0.7681, 0.6610, 0.5672, 0.6924, 0.5076, 0.3733]
        no_discriminator: [0.6596, 0.4100, 0.2497, 0.7447, 0.4637, 0.2678, 0.7316, 0.6234, 0.5292, 0.6484, 0.4587, 0.3297]
        flow_5: [0.6449, 0.3801, 0.2241, 0.7136, 0.4323, 0.2444, 0.7397, 0.6422, 0.5521, 0.6599, 0.4710, 0.3407]
        flow_5_no_discriminator: [0.6531, 0.3845, 0.2204, 0.7221, 0.4456, 0.2498, 0.7283, 0.6247, 0.5323, 0.6870, 0.5064, 0.3889]
        flow_20: [0.6558, 0.3809, 0.2187, 0.7374, 0.4660, 0.2543, 0.6744, 0.5660, 0.4818, 0.6790, 0.5001, 0.3661]
        flow_20_no_discriminator: [0.6522, 0.3943, 0.2274, 0.7255, 0.4305, 0.2418, 0.6538, 0.5324, 0.4265, 0.6391, 0.4486, 0.3149]
    table_16b:
      data: [apnews, imdb, bnc, ptb]
      metrics: [self_bleu_2, self_bleu_3, self_bleu_4]
      caveats:
        self_bleu_2: *references
        self_bleu_3: *references
        self_bleu_4: *references
      rows:
        lstm_vae: [0.866, 0.531, 0.233, 0.891, 0.632, 0.275, 0.851, 0.510, 0.163, 0.8737, 0.5411, 0.2952]
        flow_vae: [0.873, 0.552, 0.219, 0.902, 0.648, 0.262, ~, 0.520, 0.163, 0.8649, 0.4720, 0.3162]
        "TGVAE, 10 topics": [0.839, 0.512, 0.172, 0.889, 0.577, 0.242, 0.829, 0.488, 0.151, ~, ~, ~]
        "TGVAE, 30 topics": [0.811, 0.478, 0.157, 0.850, 0.560, 0.231, 0.806, 0.473, 0.150, ~, ~, ~]
        "TGVAE, 50 topics": [0.808, 0.476, 0.150, 0.842, 0.559, 0.227, 0.793, 0.469, 0.150, ~, ~, ~]
        topics_10: [0.7396, 0.5659, 0.4146, 0.7948, 0.5950, 0.3989, 0.8191, 0.7718, 0.7272, 0.7882, 0.6598, 0.5372]
        topics_30: [0.7091, 0.5093, 0.3457, 0.7783, 0.5674, 0.3729, 0.8130, 0.7358, 0.6644, 0.7575, 0.6009, 0.4707]
        full: [0.7344, 0.5373, 0.3839, 0.7911, 0.5878, 0.3827, 0.7851, 0.7407, 0.6924, 0.7695, 0.6350, 0.5092]
        no_discriminator: [0.7289, 0.5635, 0.4212, 0.8004, 0.5973, 0.3967, 0.7882, 0.7417, 0.6974, 0.7798, 0.6305, 0.4961]
        flow_5: [0.7434, 0.5599, 0.3863, 0.7834, 0.5745, 0.3795, 0.8033, 0.7565, 0.7101, 0.7641, 0.6097, 0.4792]
        flow_5_no_discriminator: [0.7588, 0.5891, 0.4215, 0.7943, 0.5796, 0.3648, 0.8142, 0.7549, 0.6942, 0.7678, 0.6320, ~]
        flow_20: [0.7516, 0.5799, 0.4147, 0.8109, 0.6008, 0.3914, 0.8107, 0.7552, 0.7097, 0.7606, 0.6127, 0.4810]
        flow_20_no_discriminator: [0.7512, 0.5735, 0.4118, 0.7949, 0.5723, 0.3674, 0.8312, 0.7788, 0.7267, 0.7764, 0.6442, 0.5257]
    table_16c: &f1
      data: [apnews, imdb, bnc, ptb]
      metrics: [bleu_f1_2, bleu_f1_3, bleu_f1_4]
      caveats:
        bleu_f1_2: *references
        bleu_f1_3: *references
        bleu_f1_4: *references
      rows:
        lstm_vae: [0.2166, 0.3491, 0.3071, 0.1843, 0.3394, 0.3364, 0.2273, 0.3448, 0.2812, 0.2033, 0.4055, 0.3843]
        flow_vae: [0.2077, 0.3439, 0.3121, 0.1689, 0.3363, 0.3401, ~, 0.3456, 0.2809, 0.2174, 0.4292, 0.3692]
        "TGVAE, 10 topics": [0.2524, 0.3916, 0.3248, 0.1883, 0.3872, 0.3446, 0.2571, 0.3645, 0.2874, ~, ~, ~]
        "TGVAE, 30 topics": [0.2904, 0.4081, 0.3324, 0.2441, 0.4014, 0.3693, 0.2837, 0.3750, 0.2998, ~, ~, ~]
        "TGVAE, 50 topics": [0.2942, 0.4124, 0.3368, 0.2544, 0.4036, 0.3651, 0.2985, 0.3751, 0.3079, ~, ~, ~]
        topics_10: [0.3720, 0.4088, 0.3362, 0.3193, 0.4265, 0.3501, 0.2875, 0.3299, 0.3513, 0.3233, 0.3998, 0.4027]
        topics_30: [0.4007, 0.4268, 0.3484, 0.3371, 0.4337, 0.3642, 0.2933, 0.3564, 0.3845, 0.3562, 0.4350, 0.4168]
        full: [0.3813, 0.4281, 0.3487, 0.3272, 0.4415, 0.3809, 0.3358, 0.3725, 0.3989, 0.3459, 0.4246, 0.4241]
        no_discriminator: [0.3842, 0.4228, 0.3490, 0.3148, 0.4310, 0.3709, 0.3284, 0.3653, 0.3850, 0.3287, 0.4093, 0.3986]
        flow_5: [0.3671, 0.4079, 0.3283, 0.3323, 0.4289, 0.3507, 0.3108, 0.3531, 0.3802, 0.3475, 0.4269, 0.4119]
        flow_5_no_discriminator: [0.3523, 0.3973, 0.3193, 0.3203, 0.4326, 0.3586, 0.2960, 0.3521, 0.3884, 0.3471, 0.4263, ~]
        flow_20: [0.3603, 0.3996, 0.3185, 0.3010, 0.4300, 0.3587, 0.2956, 0.3418, 0.3623, 0.3540, 0.4364, 0.4293]
        flow_20_no_discriminator: [0.3602, 0.4098, 0.3280, 0.3197, 0.4290, 0.3498, 0.2683, 0.3125, 0.3330, 0.3313, 0.3969, 0.3785]
    table_3a: *bleu
    table_3b: *f1
    table_4:
      data: [apnews, imdb, bnc, ptb, yelp15]
      metrics: [npmi]
      caveats:
        npmi: The paper does not state the reference corpus or the window size for co-occurrence counts.
      rows:
        lda: [0.125, 0.084, 0.106, 0.118, 0.087]
        TDLM: [0.149, 0.104, 0.102, ~, ~]
        Topic-RNN: [0.134, 0.103, 0.102, ~, ~]
        TCNLM: [0.159, 0.106, 0.114, ~, ~]
        TGVAE: [0.157, 0.105, 0.113, ~, ~]
        TATGM: [0.171, 0.121, 0.115, ~, 0.114]
        full: [0.159, 0.099, 0.114, 0.148, 0.135]
        no_discriminator: [0.155, 0.092, 0.109, 0.130, 0.123]
        no_info: [0.165, 0.084, 0.118, 0.142, 0.127]
    table_5:
      data: [apnews, imdb, bnc, ptb]
      metrics: [topic_entropy]
      caveats:
        apnews: &documents The paper does not state how a document's topic mixture is computed from those of its sentences.
        imdb: *documents
        bnc: *documents
      rows:
        lda_10: [2.29, 2.29, 2.30, 1.75]
        "VRTM, 10 topics": [2.15, 1.56, 1.76, 1.70]
        topics_10: [1.32, 1.46, 1.59, 1.46]
        lda_30: [3.39, 3.39, 3.39, 2.91]
        "VRTM, 30 topics": [2.82, 2.98, 2.88, 2.77]
        topics_30: [2.57, 2.73, 2.68, 2.84]
        lda: [3.90, 3.90, 3.90, 3.53]
        "VRTM, 50 topics": [3.30, 3.40, 3.39, 3.34]
        full: [3.01, 3.26, 3.13, 3.25]
        no_discriminator: [3.00, 3.32, 3.17, 3.28]
        no_info: [3.02, 3.30, 3.15, 3.26]
        flow_0: [3.25, 3.40, 3.31, 3.32]
    table_6:
      data: [yelp15]
      metrics: [latent_accuracy_t, latent_accuracy_s, latent_accuracy]
      rows:
        lstm_vae: [~, ~, 0.272]
        lda: [~, ~, 0.3044]
        DVAE: [~, ~, 0.424]
        TATGM: [0.3436, 0.3537, 0.4603]
        topics_10: [0.4381, 0.4697, 0.4728]
        topics_30: [0.4528, 0.4656, 0.4781]
        full: [0.4625, 0.4809, 0.4875]
        no_discriminator: [0.4709, 0.4656, 0.4806]
        no_info: [0.4322, 0.4569, 0.4712]
    # The KL rows of Table 15 are illegible in our copy of the paper.
    table_15:
      data: [apnews, imdb, bnc, ptb]
      metrics: [ppl_reconstruction]
      caveats:
        ppl_reconstruction: *no_kl_penalty
      rows:
        flow_5: [36.48, 37.48, 78.11, 27.40]
        flow_5_no_discriminator: [36.50, 37.25, 80.25, 26.84]
        flow_5_no_info: [37.11, 37.87, 79.44, 27.76]
        full: [36.35, 36.53, 76.34, 27.25]
        no_discriminator: [36.11, 37.26, 78.31, 27.67]
        no_info: [36.42, 37.09, 79.60, 26.98]
        flow_20: [36.08, 35.75, 78.45, 26.94]
        flow_20_no_discriminator: [36.09, 34.95, 79.93, 26.96]
        flow_20_no_info: [36.42, 35.92, 77.49, 26.74]

ctermgan:
  # Tables 4 and 5. For MR and CR, the paper gives only the total size.
  corpora:
    coco: {train: 10000, test: 10000, vocabulary: 6612, topic_vocabulary: 3872}
    emnlp_news: {train: 270000, test: 10000, vocabulary: 5230, topic_vocabulary: 4265}
    apnews_whole: {train: 54000, test: 2000, vocabulary: 32430, topic_vocabulary: 8564}
    bnc_whole: {train: 15000, test: 1000, vocabulary: 41496, topic_vocabulary: 10345}
    cr: {total: 1525}
    mr: {total: 4503}
  tables:
    table_2:
      data: [coco, emnlp_news, apnews_whole, bnc_whole]
      metrics: [bleu_2, bleu_4, topic_kl]
      caveats:
        bleu_2: &sampling The samples in this report exclude <unk> and use a temperature selected on the validation split.
        bleu_4: *sampling
        topic_kl: Topic KL depends on the LDA model used for evaluation, and the paper and this report use different ones.
      rows:
        conditioned_lstm: [0.734, 0.315, 0.104, 0.532, 0.107, 0.155, 0.689, 0.196, 0.060, 0.688, 0.203, 6.69e-4]
        relgan: [0.752, 0.339, 0.468, 0.675, 0.339, 0.941, 0.738, 0.258, 0.291, 0.760, 0.282, 8.89e-4]
        "TGVAE, 10 topics": [~, ~, ~, ~, ~, ~, 0.584, 0.202, ~, 0.518, 0.173, ~]
        "TGVAE, 50 topics": [~, ~, ~, ~, ~, ~, 0.629, 0.210, ~, 0.535, 0.188, ~]
        full: [0.782, 0.404, 0.053, 0.738, 0.326, 0.447, 0.794, 0.341, 0.194, 0.761, 0.242, 7.62e-4]
    table_3:
      data: [cr, mr]
      metrics: [label_accuracy, novelty, diversity]
      caveats:
        label_accuracy: The paper and this report use separately trained classifiers.
        novelty: *sampling
        diversity: *sampling
      rows:
        RNNLM: [0.552, 0.399, 0.663, 0.662, 0.267, 0.691]
        SeqGAN: [0.632, 0.437, 0.619, 0.717, 0.298, 0.641]
        "SentiGAN (k=1)": [0.731, 0.479, 0.668, 0.803, 0.344, 0.711]
        "SentiGAN (k=2)": [0.803, 0.549, 0.741, 0.885, 0.395, 0.741]
        full: [0.869, 0.539, 0.746, 0.885, 0.270, 0.700]
