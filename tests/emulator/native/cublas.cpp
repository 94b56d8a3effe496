// cuBLAS's C interface, so that ctypes calls cross a real one. blas.py does the work.

using Handle = void*;
using Size = decltype(sizeof 0);

#define FORWARD(name, parameters, arguments) \
    int(*emulated_##name) parameters;        \
    int name parameters { return emulated_##name arguments; }

extern "C" {

FORWARD(cublasCreate_v2, (Handle* handle), (handle))
FORWARD(cublasDestroy_v2, (Handle handle), (handle))
FORWARD(cublasSetMathMode, (Handle handle, int mode), (handle, mode))
FORWARD(cublasSetStream_v2, (Handle handle, void* stream), (handle, stream))
FORWARD(cublasSetWorkspace_v2, (Handle handle, void* memory, Size size), (handle, memory, size))
FORWARD(cublasSgemm_v2,
        (Handle handle, int op_a, int op_b, int m, int n, int k, const float* alpha, const float* a,
         int lda, const float* b, int ldb, const float* beta, float* c, int ldc),
        (handle, op_a, op_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc))
FORWARD(cublasGemmEx,
        (Handle handle, int op_a, int op_b, int m, int n, int k, const void* alpha, const void* a,
         int a_type, int lda, const void* b, int b_type, int ldb, const void* beta, void* c,
         int c_type, int ldc, int compute, int algorithm),
        (handle, op_a, op_b, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc,
         compute, algorithm))
FORWARD(cublasGemmBatchedEx,
        (Handle handle, int op_a, int op_b, int m, int n, int k, const void* alpha, const void* a,
         int a_type, int lda, const void* b, int b_type, int ldb, const void* beta, void* c,
         int c_type, int ldc, int count, int compute, int algorithm),
        (handle, op_a, op_b, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc,
         count, compute, algorithm))
FORWARD(cublasGemmStridedBatchedEx,
        (Handle handle, int op_a, int op_b, int m, int n, int k, const void* alpha, const void* a,
         int a_type, int lda, long long a_stride, const void* b, int b_type, int ldb,
         long long b_stride, const void* beta, void* c, int c_type, int ldc, long long c_stride,
         int count, int compute, int algorithm),
        (handle, op_a, op_b, m, n, k, alpha, a, a_type, lda, a_stride, b, b_type, ldb, b_stride,
         beta, c, c_type, ldc, c_stride, count, compute, algorithm))

// Where the real library has a name for each status, this gives the reason for the last refusal.
char emulated_refusal[512];
const char* cublasGetStatusName(int) { return emulated_refusal; }
}
