// Runs CUDA kernels on the CPU. A block's threads are coroutines that take turns at each barrier.
#include <ucontext.h>

#include <cstring>
#include <vector>

#define __global__
#define __shared__ thread_local

static struct { unsigned x; } blockIdx, threadIdx;
static ucontext_t scheduler, threads[1024];

static void __syncthreads() { swapcontext(&threads[threadIdx.x], &scheduler); }

template <typename T>
static void atomicAdd(T *address, T amount) { *address += amount; }

// Flushes denormals, as the conversion to double does under CuPy's compiler options.
static float __uint_as_float(unsigned bits) {
    float value;
    if (!(bits & 0x7f800000u)) bits &= 0x80000000u;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static double __longlong_as_double(long long bits) {
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

#include "kernels.cu"

enum { SHARED_WORDS = 1 << 16, STACK_BYTES = 1 << 14, POISON = 0xABABABABu };
thread_local unsigned shared_counts[SHARED_WORDS];

// Every parameter of the kernels is a pointer or a 64-bit integer, and spare ones do no harm.
typedef void (*Kernel)(u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64);
static Kernel kernel;
static const u64 *a;
static unsigned finished;

static void run_thread() {
    kernel(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12], a[13]);
    finished++;
}

// Returns what went wrong, or nothing.
extern "C" const char *launch(Kernel function, const u64 *arguments, unsigned blocks,
                              unsigned n_threads, unsigned shared_bytes) {
    static std::vector<char> stacks(1024 * STACK_BYTES);
    kernel = function, a = arguments;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        for (unsigned &word : shared_counts) word = POISON;
        for (unsigned t = 0; t < n_threads; t++) {
            getcontext(&threads[t]);
            threads[t].uc_stack = {&stacks[t * STACK_BYTES], 0, STACK_BYTES};
            threads[t].uc_link = &scheduler;
            makecontext(&threads[t], run_thread, 0);
        }
        for (finished = 0; !finished;)
            for (threadIdx.x = 0; threadIdx.x < n_threads; threadIdx.x++)
                swapcontext(&scheduler, &threads[threadIdx.x]);
        if (finished != n_threads) return "some threads missed a barrier";
        for (unsigned i = shared_bytes / 4; i < SHARED_WORDS; i++)
            if (shared_counts[i] != POISON) return "a write past the shared memory";
    }
    return nullptr;
}
