# Searches TA-VAE's loss weights, flow depth and Gumbel temperature. See docs/sweeps.md.
# Any key under tune can be set on the command line, as in tune.trials=54.
tune:
  data: [clinc150, coco] # corpus names or paths; data= or data.path= selects a single corpus instead
  search: optuna # or random, or grid
  trials: null # combinations of settings to try, each on every corpus; null is 27, or the full grid
  rungs: 3 # points at which trials are scored and weak ones stopped; 1 trains every trial to the end
  reduction: 3 # each rung trains this many times longer, for this many times fewer trials
  seed: 0 # the seed of the search; all trials train with the top-level seed=
  seeds: 3 # the number of new seeds that the best trial is retrained with
  parallel: null # concurrent runs per node; null is as many as its cores and GPUs allow
  gpus: 1 # GPUs per rank; with 0.25, four runs share one GPU

settings: # fixed in every trial; the command line overrides them
  model: tavae

search: # a range or a list of choices; a key that the command line sets is not searched
  model.lambda_s: {low: 0.25, high: 4, log: true}
  model.lambda_t: {low: 0.25, high: 4, log: true}
  model.lambda_d: {low: 0.01, high: 1, log: true}
  model.lambda_info: {low: 1, high: 1000, log: true}
  model.flow_depth: [0, 2, 5, 10]
  model.temperature: {low: 0.01, high: 0.15, log: true} # above 0.15, steps are several times slower
