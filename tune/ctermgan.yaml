# Searches CTERM-GAN's semantic weight and temperature schedule. All trials on a corpus share their
# pretraining. tavae.yaml explains the keys.
tune:
  data: [cr, coco]

settings:
  model: ctermgan
  # Adversarial training is expected to worsen the likelihood, so BLEU measures quality instead.
  objective.likelihood: 0
  objective.bleu: 1

search:
  model.beta: {low: 0.01, high: 3, log: true}
  model.inverse_temperature: {low: 1, high: 1000, log: true}
