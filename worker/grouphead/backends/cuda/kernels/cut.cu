// Resizes, pads, crops and mirrors decoded images of any sizes into a shard of interleaved bytes.
// A pixel has CHANNELS bytes, and REVERSED turns their order round. With ANTIALIAS the filter is
// Pillow's, across and then down: bilinear with a RADIUS of 1, and bicubic with 2. Without, it is
// bilinear, and the result is within a level of OpenCV's.

constexpr int WEIGHT_BITS = 22;

// A box of `height` x `width` is resized, and a window is taken from that at `top` and `left`.
struct Cut {
    int origin, pitch;  // In bytes. Only the part of the box that the window needs is there.
    int height, width, resized_height, resized_width, top, left, is_mirrored;
    int row;  // In the shard.
};

// Along one axis, the pixels from `first` to `stop` that make one resized pixel. Places are in
// units of 1 / (2 * resized) of a pixel, which makes them all whole numbers.
struct Taps {
    int first, stop, step, reach, first_offset;
    double scale;

    __device__ Taps(int place, int length, int resized) {
        step = 2 * resized;
        reach = 2 * RADIUS * (ANTIALIAS ? max(length, resized) : resized);
        long long centre = (2ll * place + 1) * length;
        first = max(int((centre - reach + resized) / step), 0);
        stop = min(int((centre + reach + resized) / step), length);
        first_offset = int((2ll * first + 1) * resized - centre);
        double total = 0;
        for (int tap = first; tap < stop; ++tap) total += height(tap);
        scale = double(1 << WEIGHT_BITS) / total;
    }

    __device__ double height(int tap) const {
        int distance = abs(first_offset + (tap - first) * step);
        if (RADIUS == 1) return reach - distance;
        double x = 2.0 * distance / reach;
        return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : -0.5 * (((x - 5) * x + 8) * x - 4);
    }

    __device__ int weight(int tap) const {
        double exact = height(tap) * scale;
        return int(exact + (exact < 0 ? -0.5 : 0.5));
    }
};

// A thread makes one pixel, and the grid's y is the image.
KERNEL cut(unsigned char* shard, const unsigned char* decoded, const Cut* cuts, int height,
           int width) {
    int pixel = thread_index();
    if (pixel >= height * width) return;
    Cut c = cuts[blockIdx.y];
    int y = c.top + pixel / width;
    int x = c.left + (c.is_mirrored ? width - 1 - pixel % width : pixel % width);
    long long sums[CHANNELS] = {};
    if (0 <= y && y < c.resized_height && 0 <= x && x < c.resized_width) {
        Taps rows(y, c.height, c.resized_height), columns(x, c.width, c.resized_width);
        for (int row = rows.first; row < rows.stop; ++row) {
            int across[CHANNELS] = {};
            for (int column = columns.first; column < columns.stop; ++column) {
                auto source = decoded + (c.origin + row * c.pitch + column * CHANNELS);
                int weight = columns.weight(column);
                for (int i = 0; i < CHANNELS; ++i) across[i] += source[i] * weight;
            }
            long long weight = rows.weight(row);
            for (int i = 0; i < CHANNELS; ++i) {
                // Pillow keeps bytes between its two passes.
                int level = min(max((across[i] + (1 << (WEIGHT_BITS - 1))) >> WEIGHT_BITS, 0), 255);
                sums[i] += weight * (ANTIALIAS ? level << WEIGHT_BITS : across[i]);
            }
        }
    }
    unsigned char* out = shard + (size_t(c.row) * height * width + pixel) * CHANNELS;
    for (int i = 0; i < CHANNELS; ++i) {
        int level = (sums[i] + (1ll << (2 * WEIGHT_BITS - 1))) >> (2 * WEIGHT_BITS);
        out[REVERSED ? CHANNELS - 1 - i : i] = min(max(level, 0), 255);
    }
}
