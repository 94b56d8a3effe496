# yaml-language-server: $schema=job.schema.json
#
# Fine-tunes a pretrained net on a folder of pictures. Paths start at this file's folder.
#
#   grouphead check job.yaml --preview batch.png    shows a batch as the net will see it
#   grouphead run job.yaml --out run                trains, on a GPU if there is one
#   grouphead predict run --input photos/circle     labels pictures
net:
  pretrained: hf://timm/resnet18.a1_in1k # Or a folder of the same files, or an .onnx file.
  # freeze: [conv1, bn1, "layer1.*"]     # These layers would keep their weights.
data:
  train:
    format: image_folder
    path: photos # A folder for each class. Put your own pictures in place of the drawn ones.
    transform: {crop_size: 128} # Quicker than the model's own 224, which suits real photos better.
    augment: [{random_resized_crop: {scale: [0.5, 1]}}, mirror, {color_jitter: 0.2}]
  test: {split: 0.2} # A fifth of each class is held out.
batch_size: 16
solver:
  type: AdamW
  base_lr: 1e-3
  weight_decay: 0.01
  lr_policy: cosine
  epochs: 10
  keep_best: accuracy # The best epoch's weights go into best.safetensors.
  patience: 3 # Stops after three epochs with no better result.
resources: {workers: 1}
