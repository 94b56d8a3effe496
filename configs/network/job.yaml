# Trains nothing: it says what connects its workers, and how fast they all-reduce.
# Start it as you would a real job, with as many workers and hosts. See docs/networks.md.
net:
  layers:
    - {name: nothing, type: DummyData, shape: [1]}
    - name: bus_gigabytes_per_second
      type: Python
      module: grouphead.diagnostics.network
      layer: AllReduceRate
      loss_weight: 1
batch_size: 322560  # Most numbers of workers divide this.
solver: {base_lr: 0, max_iter: 1}
resources: {workers: 2}
