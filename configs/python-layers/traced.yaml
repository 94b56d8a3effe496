# The digits, with the three layers of traced.py.
name: traced
net:
  layers:
    - {name: hidden, type: InnerProduct, bottom: data, num_output: 64}
    - {name: norm, type: Python, module: traced, layer: LayerNorm}
    - {name: mish, type: Python, module: traced, layer: Mish}
    - {name: scores, type: InnerProduct, num_output: 10}
    - name: loss
      type: Python
      module: traced
      layer: FocalLoss
      bottom: [scores, label]
      loss_weight: 1 # Without it, a Python layer's top is no loss.
    - {name: accuracy, type: Accuracy, bottom: [scores, label], phase: test}
data:
  train: {format: npz, path: ../digits/data/train.npz, transform: {scale: 0.0625}}
  test: {format: npz, path: ../digits/data/test.npz, transform: {scale: 0.0625}}
batch_size: 64
solver: {base_lr: 0.1, momentum: 0.9, lr_policy: poly, power: 1, max_iter: 200, display: 50}
