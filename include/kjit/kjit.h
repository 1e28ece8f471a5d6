/* kjit's C interface, in C99. docs/c.md is its manual, and the C++ headers give the details of each call.
 *
 * - A function that can fail gives a status. It then writes no result, and kjit_last_error() says why.
 * - A null pointer is an error, except for a stream, a struct's member that is optional, an empty array, and
 * a handle to destroy.
 * - A struct starts with its own size, so that later releases can add members. A member that is 0 has its
 *   default: write `kjit_request request = {sizeof request};` and set what you need.
 * - Handles may be destroyed in any order. Threads may share all but a cache and a reply.
 */
#ifndef KJIT_KJIT_H
#define KJIT_KJIT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

typedef enum kjit_status {
  KJIT_OK = 0,
  KJIT_ERROR = 1, /* none of the others */
  KJIT_INVALID_ARGUMENT = 2,
  KJIT_COMPILE_ERROR = 3,
  KJIT_UNAVAILABLE = 4, /* the driver, a GPU or NVRTC */
  KJIT_DRIVER_ERROR = 5,
  KJIT_OUT_OF_MEMORY = 6
} kjit_status;

/* Of this thread's latest failure, until its next. */
const char* kjit_last_error(void);

const char* kjit_version(void);

/* A CUstream or a cudaStream_t, of the device's primary context. Null is the default stream. */
typedef struct CUstream_st* kjit_stream;

/* DLPack's DLTensor: the very type if dlpack.h is included first, and otherwise the same layout. */
#ifdef DLPACK_DLPACK_H_
typedef DLTensor kjit_tensor;
#else
typedef struct kjit_tensor {
  void* data;
  struct {
    int32_t device_type;
    int32_t device_id;
  } device;
  int32_t ndim;
  struct {
    uint8_t code;
    uint8_t bits;
    uint16_t lanes;
  } dtype;
  int64_t* shape;
  int64_t* strides; /* in elements; null if it is dense */
  uint64_t byte_offset;
} kjit_tensor;
#endif

/* DLPack's numbers for a `device_type` and a `code`. */
enum { KJIT_CPU = 1, KJIT_CUDA = 2 };
enum { KJIT_INT = 0, KJIT_UINT = 1, KJIT_FLOAT = 2, KJIT_BFLOAT = 4, KJIT_FLOAT8_E4M3 = 10 };

/* Compilers */

typedef struct kjit_compiler kjit_compiler;

/* What is left out comes from the environment. */
typedef struct kjit_compiler_options {
  size_t struct_size;
  int32_t device;
  int32_t no_compile;
  const char* arch; /* such as "sm_90a": it then only compiles, and touches no driver */
  const char* cache_dir;
  const char* bundle;
} kjit_compiler_options;

kjit_status kjit_compiler_create(const kjit_compiler_options* options, kjit_compiler** compiler);
void kjit_compiler_destroy(kjit_compiler* compiler);

/* Memory on a compiler's GPU, for callers with no CUDA of their own */

typedef struct kjit_buffer kjit_buffer;

/* It is allocated and freed in the order of `stream`, which must outlive it. */
kjit_status kjit_buffer_create(const kjit_compiler* compiler, kjit_stream stream, size_t bytes,
                               kjit_buffer** buffer, void** data);
void kjit_buffer_destroy(kjit_buffer* buffer);

/* Queues a copy between any two of device and host memory. */
kjit_status kjit_copy(const kjit_compiler* compiler, kjit_stream stream, void* to, const void* from,
                      size_t bytes);
kjit_status kjit_synchronize(const kjit_compiler* compiler, kjit_stream stream);

/* Ops */

typedef struct kjit_op kjit_op;

enum { KJIT_TENSOR = 0, KJIT_INTEGER = 1, KJIT_NUMBER = 2 };

typedef struct kjit_argument {
  size_t struct_size;
  const char* name;
  const kjit_tensor* tensor;
  int64_t kind; /* which of its three values it has */
  int64_t integer;
  double number;
} kjit_argument;

/* Each op's fields and arguments, as `kjit list --json` prints them. The text is never freed. */
kjit_status kjit_list_ops(const char** json);

kjit_status kjit_op_compile(const kjit_compiler* compiler, const char* spec_json, kjit_op** op);
void kjit_op_destroy(kjit_op* op);

/* The spec with every default filled in. The text lasts as long as the op. */
kjit_status kjit_op_spec(const kjit_op* op, const char** json);

/* Queues the work. It never compiles or waits, so it can be captured. */
kjit_status kjit_op_execute(const kjit_op* op, kjit_stream stream, const kjit_argument* arguments,
                            size_t count);
kjit_status kjit_op_workspace_bytes(const kjit_op* op, const kjit_argument* arguments, size_t count,
                                    size_t* bytes);

/* Your own programs */

typedef struct kjit_module kjit_module;
typedef struct kjit_kernel kjit_kernel;

/* Its lists are optional, and end with a null pointer. */
typedef struct kjit_program {
  size_t struct_size;
  const char* source;
  const char* name;           /* for logs */
  const char* config_json;    /* an object: each member of `struct Config` */
  const char* const* headers; /* a name, its text, a name, its text */
  const char* const* include_dirs;
  const char* const* options;
  const char* const* kernels; /* templates to instantiate */
} kjit_program;

/* An extent of 0 stands for 1, but for the grid's first, with which nothing is launched. */
typedef struct kjit_launch {
  size_t struct_size;
  uint32_t grid[3];
  uint32_t block[3];
  uint32_t cluster[3];
  uint32_t shared_bytes;
  int32_t cooperative;
  int32_t dependent;
} kjit_launch;

kjit_status kjit_module_compile(const kjit_compiler* compiler, const kjit_program* program,
                                kjit_module** module);
void kjit_module_destroy(kjit_module* module);

/* The text lasts as long as the module. */
kjit_status kjit_module_ptx(const kjit_module* module, const char** ptx);

/* By its name in C++, such as "reduce<float, 256>". */
kjit_status kjit_kernel_load(const kjit_module* module, const char* name, kjit_kernel** kernel);
void kjit_kernel_destroy(kjit_kernel* kernel);

/* `arguments` point to the values, as for cuLaunchKernel. Their `sizes` must be the parameters'. */
kjit_status kjit_kernel_launch(const kjit_kernel* kernel, kjit_stream stream, const kjit_launch* launch,
                               const void* const* arguments, const size_t* sizes, size_t count);

/* Models */

typedef struct kjit_model kjit_model;
typedef struct kjit_cache kjit_cache;

typedef struct kjit_model_info {
  size_t struct_size;
  int32_t vocabulary;
  int32_t max_context;
  const int32_t* end_tokens; /* as long as the model lasts */
  size_t end_token_count;
} kjit_model_info;

typedef struct kjit_cache_options {
  size_t struct_size;
  int32_t sequences;
  int32_t max_context;
  int32_t tokens;
  int32_t chunk;
  const char* dtype;  /* "bf16" or "e4m3" */
  const char* engine; /* "composed" or "megakernel" */
} kjit_cache_options;

typedef struct kjit_feed {
  size_t struct_size;
  int64_t sequence;
  const int32_t* tokens;
  size_t token_count;
  int64_t logits; /* so many of the last tokens get a row; 0 for none */
} kjit_feed;

/* From a Hugging Face folder: on the compiler's GPU, or as the reference in f32 on the CPU. */
kjit_status kjit_model_load(const kjit_compiler* compiler, const char* folder, kjit_model** model);
kjit_status kjit_model_load_reference(const char* folder, kjit_model** model);
void kjit_model_destroy(kjit_model* model);
kjit_status kjit_model_describe(const kjit_model* model, kjit_model_info* info);

kjit_status kjit_cache_create(const kjit_model* model, const kjit_cache_options* options, kjit_cache** cache);
void kjit_cache_destroy(kjit_cache* cache);
kjit_status kjit_cache_add(kjit_cache* cache, int64_t* sequence);
kjit_status kjit_cache_fork(kjit_cache* cache, int64_t sequence, int64_t* copy);
kjit_status kjit_cache_truncate(kjit_cache* cache, int64_t sequence, int32_t length);
kjit_status kjit_cache_remove(kjit_cache* cache, int64_t sequence);
kjit_status kjit_cache_length(const kjit_cache* cache, int64_t sequence, int32_t* length);

/* Gives [rows, vocabulary] of f32, which last until the cache's next forward. On a GPU it does not wait, and
 * the cache's stream writes them. */
kjit_status kjit_model_forward(const kjit_model* model, kjit_cache* cache, const kjit_feed* feeds,
                               size_t count, kjit_tensor* logits);
kjit_status kjit_cache_stream(const kjit_cache* cache, kjit_stream* stream);

/* Waits for the latest forward, and copies its `count` logits to the host. */
kjit_status kjit_cache_logits(const kjit_cache* cache, float* logits, size_t count);

/* Schedulers */

typedef struct kjit_scheduler kjit_scheduler;
typedef struct kjit_reply kjit_reply;

typedef struct kjit_scheduler_options {
  size_t struct_size;
  int32_t sequences;
  int32_t max_context;
  int32_t tokens;
  int32_t chunk;
  const char* dtype;
  const char* engine;
  int32_t batch_invariant;
  int32_t no_prefix_reuse;
  int64_t drafts; /* for speculative decoding */
  const kjit_model* draft_model;
  const char* draft_format;
  int64_t always_draft;
  int64_t host_cache_bytes;
} kjit_scheduler_options;

typedef struct kjit_request {
  size_t struct_size;
  const int32_t* prompt;
  size_t prompt_count;
  int32_t max_tokens;
  int32_t top_k;
  double temperature;
  double top_p;
  double min_p;
  double repetition_penalty;
  double presence_penalty;
  double frequency_penalty;
  const int64_t* seed;       /* by default a random one */
  const int32_t* end_tokens; /* by default the model's */
  size_t end_token_count;
  int64_t log_probs; /* asks for each token's */

  /* The scheduler's thread calls these with `user`, until the reply is destroyed. Before each draw, `mask`
   * gets the token drawn before, or -1, and clears bit t % 32 of word t / 32 to rule out token t; if it gives
   * other than 0, the request fails. `on_news` must be quick. */
  int (*mask)(void* user, int32_t latest, uint32_t* allowed, size_t words);
  void (*on_news)(void* user);
  void* user;

  const char* cache_salt; /* only requests with the same one share prefixes */

  int64_t min_tokens;
  const int32_t* bias_tokens; /* each one's logit gets the bias beside it */
  const double* biases;
  size_t bias_count;
} kjit_request;

enum { KJIT_RUNNING = 0, KJIT_END_TOKEN = 1, KJIT_MAX_TOKENS = 2, KJIT_CANCELLED = 3 };

/* What has come since the last read. Its arrays last until the next. */
typedef struct kjit_reply_part {
  size_t struct_size;
  const int32_t* tokens;
  const float* log_probs; /* if the request asked */
  size_t count;
  int32_t finish;
  int32_t cached_tokens;
} kjit_reply_part;

kjit_status kjit_scheduler_create(const kjit_model* model, const kjit_scheduler_options* options,
                                  kjit_scheduler** scheduler);

/* The engine that takes a step of one token: "megakernel", "composed" or "reference". */
kjit_status kjit_scheduler_engine(const kjit_scheduler* scheduler, const char** name);

kjit_status kjit_scheduler_draft_counts(const kjit_scheduler* scheduler, int64_t* checked, int64_t* accepted);

/* Cancels its requests, and waits for its thread. */
void kjit_scheduler_destroy(kjit_scheduler* scheduler);
kjit_status kjit_scheduler_submit(kjit_scheduler* scheduler, const kjit_request* request, kjit_reply** reply);

/* The first waits for a token or for the end, and the second does not wait. */
kjit_status kjit_reply_read(kjit_reply* reply, kjit_reply_part* part);
kjit_status kjit_reply_poll(kjit_reply* reply, kjit_reply_part* part);

/* Any thread may call it. */
kjit_status kjit_reply_cancel(kjit_reply* reply);

/* Cancels its request. Its callbacks are not called again, and none is under way when this returns. */
void kjit_reply_destroy(kjit_reply* reply);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif
