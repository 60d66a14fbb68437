/* The `cuda` back end's kernels. cuda_backend.py puts indexing.h in front of this file.
 *
 * A row is shared among `blocks_per_row` blocks. Each block leaves two numbers in `partials`, which
 * the host reduces, so that a sum is the same on every run.
 */
#define THREADS 256
#define IN_FLIGHT 8 /* loads that a thread issues before it needs the first */

extern __shared__ unsigned shared_counts[];

/* CuPy compiles with -ftz=true, under which a plain conversion would turn denormals into zero. */
INDEXING double widen_single(unsigned bits) {
    if (bits & 0x7f800000u) return __uint_as_float(bits);
    const double magnitude = (bits & 0x007fffffu) * 1.401298464324817e-45; /* 2^-149 */
    return bits >> 31 ? -magnitude : magnitude;
}

INDEXING double widen(double value) { return value; }
INDEXING double widen(unsigned float32) { return widen_single(float32); }
INDEXING double widen(unsigned short bfloat16) { return widen_single((unsigned)bfloat16 << 16); }

/* Calls `visit` with each of this thread's samples. Strides are in items. */
template <typename Item, typename Visit>
INDEXING void for_each_sample(const Item *samples, i64 row_stride, i64 stride, i64 width,
                              const i64 *lengths, i64 blocks_per_row, Visit visit) {
    const i64 r = blockIdx.x / blocks_per_row, step = blocks_per_row * THREADS;
    const i64 length = lengths && lengths[r] < width ? lengths[r] : width;
    const Item *row = samples + r * row_stride;
    i64 i = blockIdx.x % blocks_per_row * THREADS + threadIdx.x;
    for (; i + (IN_FLIGHT - 1) * step < length; i += IN_FLIGHT * step) {
        Item items[IN_FLIGHT];
#pragma unroll
        for (int j = 0; j < IN_FLIGHT; j++) items[j] = row[(i + j * step) * stride];
#pragma unroll
        for (int j = 0; j < IN_FLIGHT; j++) visit(widen(items[j]));
    }
    for (; i < length; i += step) visit(widen(row[i * stride]));
}

/* Combines one value from each thread of the block, and writes the result. Also a barrier. */
template <typename Combine>
INDEXING void reduce(double value, Combine combine, double *result) {
    __shared__ double values[THREADS];
    values[threadIdx.x] = value;
    __syncthreads();
    for (unsigned half = THREADS / 2; half > 0; half /= 2) {
        if (threadIdx.x < half)
            values[threadIdx.x] = combine(values[threadIdx.x], values[threadIdx.x + half]);
        __syncthreads();
    }
    if (threadIdx.x == 0) *result = values[0];
}

#define SAMPLE_PARAMETERS(Item)                                                       \
    const Item *samples, i64 row_stride, i64 stride, i64 width, const i64 *lengths, \
        i64 blocks_per_row
#define SAMPLES samples, row_stride, stride, width, lengths, blocks_per_row
#define COUNT_PARAMETERS                                                                    \
    const Rule *rules, const u64 *table, const double *edges, i64 edges_are_shared, i64 n_bins, \
        i64 counts_fit, u64 *all_counts, double *partials

/* Partials: the sum, and how many were dropped. A block sees fewer than 2^32 samples. */
template <typename Item>
INDEXING void count(SAMPLE_PARAMETERS(Item), COUNT_PARAMETERS) {
    const i64 r = blockIdx.x / blocks_per_row, which = edges_are_shared ? 0 : r;
    const Rule rule = rules[which];
    const double *row_edges = edges + which * (n_bins - 1);
    const i64 n_shared = counts_fit ? n_bins : 0;
    u64 *counts = all_counts + r * n_bins;
    for (i64 b = threadIdx.x; b < n_shared; b += THREADS) shared_counts[b] = 0;
    __syncthreads();

    double sum = 0;
    unsigned dropped = 0;
    for_each_sample(SAMPLES, [&](double value) {
        if (!is_finite(value)) {
            dropped++;
            return;
        }
        const u64 bin = bin_of(rule, table, row_edges, n_bins - 1, value);
        if (counts_fit)
            atomicAdd(&shared_counts[bin], 1u);
        else
            atomicAdd(&counts[bin], 1ull);
        sum += value;
    });

    const auto plus = [](double a, double b) { return a + b; };
    reduce(sum, plus, &partials[2 * (i64)blockIdx.x]);
    reduce(dropped, plus, &partials[2 * (i64)blockIdx.x + 1]);
    for (i64 b = threadIdx.x; b < n_shared; b += THREADS)
        if (shared_counts[b]) atomicAdd(&counts[b], (u64)shared_counts[b]);
}

/* Partials: the least and the greatest finite value. */
template <typename Item>
INDEXING void finite_range(SAMPLE_PARAMETERS(Item), double *partials) {
    const auto least = [](double a, double b) { return a < b ? a : b; };
    const auto greatest = [](double a, double b) { return a > b ? a : b; };
    double low = __longlong_as_double(INFINITY_BITS), high = -low;
    for_each_sample(SAMPLES, [&](double value) {
        if (is_finite(value)) low = least(low, value), high = greatest(high, value);
    });
    reduce(low, least, &partials[2 * (i64)blockIdx.x]);
    reduce(high, greatest, &partials[2 * (i64)blockIdx.x + 1]);
}

#define KERNELS(dtype, Item)                                                                   \
    extern "C" __global__ void count_##dtype(SAMPLE_PARAMETERS(Item), COUNT_PARAMETERS) {      \
        count(SAMPLES, rules, table, edges, edges_are_shared, n_bins, counts_fit, all_counts,  \
              partials);                                                                       \
    }                                                                                          \
    extern "C" __global__ void range_##dtype(SAMPLE_PARAMETERS(Item), double *partials) {      \
        finite_range(SAMPLES, partials);                                                       \
    }

KERNELS(float64, double)
KERNELS(float32, unsigned)
KERNELS(bfloat16, unsigned short)
