// A test double of libcublas.so.13, for the rehearsal of `make gpu`. It checks its arguments, and multiplies nothing.
#include <unistd.h>

enum { SUCCESS = 0, INVALID_VALUE = 7, BFLOAT16 = 14, COMPUTE_32F = 68, DEFAULT_ALGORITHM = -1 };

static struct context {
  void *stream;
} context;

int cublasCreate_v2(struct context **handle) {
  *handle = &context;
  return SUCCESS;
}

int cublasSetStream_v2(struct context *handle, void *stream) {
  handle->stream = stream;
  return SUCCESS;
}

int cublasGemmEx(struct context *handle, int transpose_a, int transpose_b, int m, int n, int k, const float *alpha,
                 const void *a, int a_type, int a_step, const void *b, int b_type, int b_step, const float *beta, void *c,
                 int c_type, int c_step, int compute_type, int algorithm) {
  int is_valid = handle == &context && handle->stream && !transpose_a && !transpose_b && m > 0 && n > 0 && k > 0 &&
                 *alpha == 1 && *beta == 0 && a && b && c && c != a && c != b && a_step >= m && b_step >= k &&
                 c_step >= m && a_type == BFLOAT16 && b_type == BFLOAT16 && c_type == BFLOAT16 &&
                 compute_type == COMPUTE_32F && algorithm == DEFAULT_ALGORITHM;
  usleep(20);
  return is_valid ? SUCCESS : INVALID_VALUE;
}
