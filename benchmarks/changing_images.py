"""The data layer of the net whose input changes its size in every step."""

import grouphead
from benchmarks.sizes import changing_images


class ChangingImages(grouphead.Layer):
    def setup(self, bottom, top):
        self._samples = changing_images()
        self._sample = next(self._samples)

    def reshape(self, bottom, top):
        for blob, values in zip(top, self._sample, strict=True):
            blob.reshape(*values.shape)

    def forward(self, bottom, top):
        top[0].data[...] = self._sample[0] * 2**-8
        top[1].data[...] = self._sample[1]
        self._sample = next(self._samples)
