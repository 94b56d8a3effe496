# yaml-language-server: $schema=job.schema.json
#
# Trains a U-Net to give each pixel a class. Paths start at this file's folder.
#
#   grouphead check job.yaml --preview batch.png        shows a batch, with its masks
#   grouphead run job.yaml --out run                    trains, on a GPU if there is one
#   grouphead predict run --input images --out found    writes a mask for each picture
net:
  builder: unet:build # The function build of unet.py, beside this file.
  args: {classes: 4, width: 16, depth: 3}
data:
  train:
    format: image_mask
    path: images # Put your own pictures and masks in place of the drawn ones.
    masks: masks # A PNG of the same name for each picture. A pixel is its class, or 255 for none.
    classes: [background, circle, square, triangle]
    transform: {resize: 96, crop_size: 96, mean_value: 128, scale: 0.0156}
    augment: [{random_resized_crop: {scale: [0.5, 1]}}, mirror, {color_jitter: 0.2}]
  test: {split: 0.2}
batch_size: 8
solver:
  type: AdamW
  base_lr: 3e-3
  lr_policy: cosine
  epochs: 20
  keep_best: confusion/mean_iou
resources: {workers: 1}
