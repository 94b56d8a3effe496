"""The layers of Caffe's forks."""
