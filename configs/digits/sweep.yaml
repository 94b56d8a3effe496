# Looks for the best rate and dropout of job.yaml, on a cluster: grouphead sweep sweep.yaml
job: job.yaml
metric: accuracy
parameters:
  solver.base_lr: {log_uniform: [1e-4, 1]}
  net.layers.drop.dropout_ratio: [0.1, 0.3, 0.5]
  solver.test_interval: 45 # A single value is the same in every trial.
trials: 12
halving: true
