# yaml-language-server: $schema=job.schema.json
#
# Fine-tunes a language model on a text. Paths start at this file's folder.
#
#   grouphead run job.yaml --out run               trains, on a GPU if there is one
#   grouphead export run --to hub --out my-gpt2    writes files that transformers loads
net:
  pretrained: hf://distilbert/distilgpt2
data:
  train:
    format: text
    path: text.txt # Put your own file here, or a folder of them. The model's tokenizer reads it.
    length: 128 # Tokens in each sample.
  test: {split: 0.1}
batch_size: 8
solver:
  type: AdamW
  base_lr: 1e-4
  weight_decay: 0.01
  clip_gradients: 1
  lr_policy: cosine
  epochs: 2
  test_initialization: true # Shows the loss before any training, too.
  keep_best: loss
resources: {workers: 1}
