# A small vision transformer on Fashion-MNIST, for about two epochs. The data is Debian's
# dataset-fashion-mnist package; if the four files are elsewhere, add --set data.folder=FOLDER.
name: fashion-vit
seed: 1
net:
  builder: "transformer:vit"
  args: {size: 28, patch: 7, width: 64, depth: 4, heads: 4, classes: 10, drop_path: 0.05}
  python_path: ../nets
data:
  folder: /usr/share/datasets/fashion-mnist
  train:
    format: idx
    data: train-images-idx3-ubyte.gz
    label: train-labels-idx1-ubyte.gz
    transform: {mean_value: 73, scale: 0.011}
  test:
    format: idx
    data: t10k-images-idx3-ubyte.gz
    label: t10k-labels-idx1-ubyte.gz
    transform: {mean_value: 73, scale: 0.011}
batch_size: 64
shard_size: 32
solver:
  type: AdamW
  base_lr: 2e-3
  lr_policy: cosine
  warmup_iter: 100
  weight_decay: 0.05
  max_iter: 2000
  test_interval: 500
resources: {workers: 2, min_workers: 1}
