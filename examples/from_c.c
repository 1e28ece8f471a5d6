/* Runs an op on the GPU and then, given a model's folder and token ids, generates from those.
 *
 *   cc -std=c99 from_c.c $(pkg-config --cflags --libs kjit) -o from_c
 */

#include <kjit/kjit.h>
#include <stdio.h>
#include <stdlib.h>

enum { width = 8, most_tokens = 4096 };

static void check(kjit_status status) {
  if (status == KJIT_OK) return;
  fprintf(stderr, "%s\n", kjit_last_error());
  exit(1);
}

static void normalize(const kjit_compiler* compiler) {
  float row[width] = {3, -3, 3, -3, 3, -3, 3, -3};
  int64_t shape[] = {1, width};
  kjit_tensor x = {NULL, {KJIT_CUDA, 0}, 2, {KJIT_FLOAT, 32, 1}, shape, NULL, 0};
  const kjit_argument arguments[] = {{sizeof(kjit_argument), "x", &x}, {sizeof(kjit_argument), "y", &x}};
  kjit_op* op;
  kjit_buffer* buffer;

  check(kjit_op_compile(
      compiler, "{\"op\": \"rms_norm\", \"dtype\": \"f32\", \"hidden\": 8, \"weight\": \"none\"}", &op));
  check(kjit_buffer_create(compiler, NULL, sizeof row, &buffer, &x.data));
  check(kjit_copy(compiler, NULL, x.data, row, sizeof row));
  check(kjit_op_execute(op, NULL, arguments, 2));
  check(kjit_copy(compiler, NULL, row, x.data, sizeof row));
  check(kjit_synchronize(compiler, NULL));
  printf("%.3f %.3f\n", row[0], row[1]); /* 1.000 -1.000 */
  kjit_buffer_destroy(buffer);
  kjit_op_destroy(op);
}

static void generate(const kjit_compiler* compiler, const char* folder, char** ids, int count) {
  static int32_t prompt[most_tokens];
  const kjit_scheduler_options options = {sizeof options, .sequences = 1};
  const kjit_request request = {sizeof request, prompt, (size_t)count, .max_tokens = 32};
  kjit_reply_part part = {sizeof part};
  kjit_model* model;
  kjit_scheduler* scheduler;
  kjit_reply* reply;

  for (int i = 0; i < count; ++i) prompt[i] = atoi(ids[i]);
  check(kjit_model_load(compiler, folder, &model));
  check(kjit_scheduler_create(model, &options, &scheduler));
  check(kjit_scheduler_submit(scheduler, &request, &reply));
  while (part.finish == KJIT_RUNNING) {
    check(kjit_reply_read(reply, &part));
    for (size_t i = 0; i < part.count; ++i) printf("%d ", (int)part.tokens[i]);
  }
  printf("\n");
  kjit_reply_destroy(reply);
  kjit_scheduler_destroy(scheduler);
  kjit_model_destroy(model);
}

int main(int count, char** words) {
  const kjit_compiler_options options = {sizeof options};
  kjit_compiler* compiler;
  if (count == 2 || count > 2 + most_tokens) {
    fprintf(stderr, "usage: from_c [MODEL_FOLDER TOKEN_ID...], with up to %d of those\n", most_tokens);
    return 2;
  }
  check(kjit_compiler_create(&options, &compiler));
  normalize(compiler);
  if (count > 2) generate(compiler, words[1], words + 2, count - 2);
  kjit_compiler_destroy(compiler);
  return 0;
}
