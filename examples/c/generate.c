// Generates text with the GPT-2 that export.py wrote. `make example-c` builds and runs it.
//
//     generate MODEL VOCABULARY DEVICE LENGTH TOKEN...
#include <fatwood.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { FIRST_TOKEN = 5, LONGEST_TOKEN = 256 };

static double seconds(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

// Without a vocabulary, it prints the number.
static void print_token(FILE *vocabulary, int64_t token) {
    char text[LONGEST_TOKEN + 1] = "";
    if (vocabulary && !fseek(vocabulary, token * LONGEST_TOKEN, SEEK_SET) &&
        fread(text, LONGEST_TOKEN, 1, vocabulary)) {
        fputs(text, stdout);
    } else {
        printf("%lld ", (long long)token);
    }
}

int main(int count, char **words) {
    if (count <= FIRST_TOKEN) {
        fputs("usage: generate MODEL VOCABULARY DEVICE LENGTH TOKEN...\n", stderr);
        return 2;
    }
    fw_error error = {FW_OK, ""};
    fw_model *model = fw_model_load(words[1], &(fw_load_options){.device = words[3]}, &error);
    fw_instance *instance = model ? fw_instance_new(model, &error) : NULL;
    FILE *vocabulary = fopen(words[2], "rb");
    int64_t length = strtoll(words[4], NULL, 10);
    int64_t token = 0;
    int64_t position = 0;
    fw_ndarray inputs[] = {{FW_TYPE_I64, 1, {1}, &token}, {FW_TYPE_I64, 1, {1}, &position}};
    fw_ndarray next;
    double start = seconds();
    for (; instance && position < length; position++) {
        if (FIRST_TOKEN + position < count) {
            token = strtoll(words[FIRST_TOKEN + position], NULL, 10);
            start = seconds();
        }
        print_token(vocabulary, token);
        if (!fw_instance_run(instance, inputs, 2, &next, 1, &error)) {
            break;
        }
        token = *(const int64_t *)next.data;
    }
    if (error.status == FW_OK) {
        puts("");
        fprintf(stderr, "%.3f ms for each new token\n",
                1e3 * (seconds() - start) / (double)(length - (count - FIRST_TOKEN - 1)));
    } else {
        fprintf(stderr, "%s\n", error.message);
    }
    if (vocabulary) {
        fclose(vocabulary);
    }
    fw_instance_free(instance);
    fw_model_free(model);
    return error.status != FW_OK;
}
