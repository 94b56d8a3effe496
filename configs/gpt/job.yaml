# yaml-language-server: $schema=../job.schema.json
#
# A small GPT learns to guess the next byte of the reference manual that comes with Python. For a
# text of your own, add its full path to the args of both sources, as `path`.
name: gpt
seed: 1
net:
  builder: "transformer:gpt"
  args: {vocabulary: 256, length: 64, width: 128, depth: 2, heads: 4}
  python_path: ../nets
data:
  train: {format: python, module: text_windows, source: TextWindows, args: {part: train, length: 64}}
  test: {format: python, module: text_windows, source: TextWindows, args: {part: test, length: 64}}
batch_size: 32
shard_size: 16
solver:
  type: AdamW
  base_lr: 4e-3
  lr_policy: cosine
  warmup_iter: 50
  momentum2: 0.99
  weight_decay: 0.1
  clip_gradients: 1
  max_iter: 800
  test_interval: 200
resources: {workers: 2, min_workers: 1}
