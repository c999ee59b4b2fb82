// fatwood-run: runs an exported model on .npy files.
#include "base/os.h"
#include "base/text.h"
#include "npy.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define USAGE                                                                                            \
    "usage: fatwood-run MODEL [--input A.npy ...] [--output B.npy ...] [--device DEVICE] [--threads N] " \
    "[--info] [--bench]\n\n"                                                                             \
    "  --input    a file for each of the model's inputs, in order\n"                                     \
    "  --output   a file for each of its outputs, or for the first few\n"                                \
    "  --device   cpu (the default), cuda or cuda:N\n"                                                   \
    "  --threads  how many to use on the CPU; the default is all\n"                                      \
    "  --info     describe the inputs and outputs\n"                                                     \
    "  --bench    time the model, on zeros of the exported sizes if there are no inputs\n"

enum { MISUSED = 2, WARM_UP_RUNS = 4, FEWEST_RUNS = 5, MOST_RUNS = 10000, BENCH_SECONDS = 2 };

typedef struct {
    const char **at;
    size_t count;
} words;

typedef struct {
    fw_context *context;
    words given, paths, inputs, outputs, devices, threads;
    bool shows_info, benches, is_understood;
    const char *reading; // The file that an error is about.
    fw_model *model;
    fw_instance *instance;
} command;

// An option takes one word, or for files all the words that follow it.
static void read_words(command *c) {
    const struct {
        const char *name;
        words *values;
        bool *flag;
    } options[] = {{"--input", &c->inputs, NULL},    {"--output", &c->outputs, NULL},
                   {"--device", &c->devices, NULL},  {"--threads", &c->threads, NULL},
                   {"--info", NULL, &c->shows_info}, {"--bench", NULL, &c->benches}};
    words *taker = &c->paths;
    const char *wanting = NULL;
    for (size_t n = 0; n < c->given.count; n++) {
        const char *word = c->given.at[n];
        if (*word == '-') {
            size_t length = strcspn(word, "=");
            size_t k = 0;
            while (k < FW_COUNT(options) &&
                   (strlen(options[k].name) != length || strncmp(word, options[k].name, length) != 0)) {
                k++;
            }
            if (wanting) {
                break;
            }
            if (k == FW_COUNT(options) || (options[k].flag && word[length])) {
                fw_fail(c->context, FW_ERROR_INVALID, "there is no option %s", word);
            }
            taker = options[k].values ? options[k].values : &c->paths;
            wanting = options[k].values ? options[k].name : NULL;
            if (options[k].flag) {
                *options[k].flag = true;
            }
            word = word[length] ? word + length + 1 : NULL;
        }
        if (word) {
            taker->at = taker->at ? taker->at : FW_NEW(c->context, const char *, c->given.count);
            taker->at[taker->count++] = word;
            taker = taker == &c->inputs || taker == &c->outputs ? taker : &c->paths;
            wanting = NULL;
        }
    }
    if (wanting) {
        fw_fail(c->context, FW_ERROR_INVALID, "%s needs a value", wanting);
    }
    if (c->paths.count != 1) {
        fw_fail(c->context, FW_ERROR_INVALID, "it takes one model, before any --input or --output");
    }
}

static fw_load_options read_options(command *c) {
    read_words(c);
    char *end = "";
    long threads = c->threads.count ? strtol(c->threads.at[c->threads.count - 1], &end, 10) : 0;
    if (*end || threads > INT16_MAX || threads < (c->threads.count > 0)) {
        fw_fail(c->context, FW_ERROR_INVALID, "--threads needs a positive number");
    }
    c->is_understood = true;
    return (fw_load_options){.device = c->devices.count ? c->devices.at[c->devices.count - 1] : NULL,
                             .threads = (int)threads};
}

static void require(const command *c, bool is_done, const fw_error *error) {
    if (!is_done) {
        fw_fail(c->context, error->status, "%s", error->message);
    }
}

static fw_ndarray *read_inputs(command *c) {
    size_t count = fw_model_input_count(c->model);
    if ((c->inputs.count != count && (c->inputs.count || !c->benches)) ||
        c->outputs.count > fw_model_output_count(c->model)) {
        fw_fail(c->context, FW_ERROR_INVALID,
                "%zu inputs and %zu outputs were given, and these are expected:\n%s", c->inputs.count,
                c->outputs.count, fw_model_describe(c->model));
    }
    fw_ndarray *inputs = FW_NEW(c->context, fw_ndarray, count);
    for (size_t n = 0; n < count; n++) {
        const fw_port *port = fw_model_input(c->model, n);
        if (c->inputs.count) {
            c->reading = c->inputs.at[n];
            inputs[n] = npy_read(c->context, fw_map_file(c->context, c->reading));
            c->reading = NULL;
        } else {
            inputs[n] = (fw_ndarray){.type = port->type, .rank = port->rank};
            memcpy(inputs[n].sizes, port->example, sizeof port->example);
            inputs[n].data =
                fw_allocate(c->context, npy_element_count(&inputs[n]) + 1, fw_type_bytes(port->type));
        }
    }
    return inputs;
}

static int compare_times(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double run_once(const command *c, const fw_ndarray *inputs, fw_ndarray *outputs) {
    fw_error error;
    require(c, fw_instance_reset(c->instance, &error), &error);
    double start = fw_seconds();
    require(c,
            fw_instance_run(c->instance, inputs, fw_model_input_count(c->model), outputs,
                            fw_model_output_count(c->model), &error),
            &error);
    return fw_seconds() - start;
}

static void bench(const command *c, const fw_ndarray *inputs, fw_ndarray *outputs) {
    double *times = FW_NEW(c->context, double, MOST_RUNS);
    size_t count = 0;
    for (int n = 0; n < WARM_UP_RUNS; n++) {
        run_once(c, inputs, outputs);
    }
    for (double end = fw_seconds() + BENCH_SECONDS;
         count < FEWEST_RUNS || (count < MOST_RUNS && fw_seconds() < end);) {
        times[count++] = run_once(c, inputs, outputs);
    }
    qsort(times, count, sizeof *times, compare_times);
    printf("median %.3f ms, best %.3f ms, of %zu runs\n", 1e3 * times[count / 2], 1e3 * times[0], count);
}

static void perform(void *state) {
    command *c = state;
    fw_load_options options = read_options(c);
    fw_error error;
    double start = fw_seconds();
    c->model = fw_model_load(c->paths.at[0], &options, &error);
    require(c, c->model, &error);
    if (c->shows_info) {
        printf("%s", fw_model_describe(c->model));
    }
    if (c->shows_info && !c->benches && !c->inputs.count && !c->outputs.count) {
        return;
    }
    c->instance = fw_instance_new(c->model, &error);
    require(c, c->instance, &error);
    const fw_ndarray *inputs = read_inputs(c);
    fw_ndarray *outputs = FW_NEW(c->context, fw_ndarray, fw_model_output_count(c->model));
    run_once(c, inputs, outputs);
    double first = fw_seconds() - start;
    for (size_t n = 0; n < c->outputs.count; n++) {
        npy_write(c->context, c->outputs.at[n], &outputs[n]);
    }
    if (c->benches) {
        printf("first result after %.3f s\n", first);
        bench(c, inputs, outputs);
    } else if (!c->outputs.count) {
        printf("It ran. Name files with --output to keep its results.\n");
    }
}

static int run_command(int count, const char **given) {
    if (count > 1 && (strcmp(given[count - 1], "--help") == 0 || strcmp(given[count - 1], "-h") == 0)) {
        return fputs(USAGE, stdout) < 0;
    }
    command c = {.context = fw_context_new(), .given = {given + 1, (size_t)count - 1}};
    int status = !c.context || !fw_guard(c.context, perform, &c);
    if (status) {
        (void)fprintf(stderr, "fatwood-run: %s%s%s\n%s", c.reading ? c.reading : "", c.reading ? ": " : "",
                      c.context ? fw_context_error(c.context)->message : "out of memory",
                      c.is_understood ? "" : USAGE);
    }
    fw_instance_free(c.instance);
    fw_model_free(c.model);
    fw_context_free(c.context);
    return c.is_understood ? status : MISUSED;
}

int main(int count, const char **given) {
    return fw_run_main(run_command, count, given);
}
