// Generates text with the model that export.py wrote. `make example-c` builds and runs it.
//
//     generate MODEL VOCABULARY DEVICE NEW_TOKENS TOKEN...
#include <fatwood.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { FIRST_TOKEN = 5, LONGEST_TOKEN = 256 };

typedef struct {
    FILE *vocabulary;
    int count;
    double first, last; // When the tokens came.
} printer;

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

static bool on_token(void *state, int64_t token) {
    printer *out = state;
    out->last = seconds();
    out->first = out->count++ ? out->first : out->last;
    print_token(out->vocabulary, token);
    return fflush(stdout) == 0;
}

int main(int count, char **words) {
    size_t length = count > FIRST_TOKEN ? (size_t)(count - FIRST_TOKEN) : 0;
    int64_t *prompt = length ? calloc(length, sizeof *prompt) : NULL;
    if (!prompt) {
        fputs("usage: generate MODEL VOCABULARY DEVICE NEW_TOKENS TOKEN...\n", stderr);
        return 2;
    }
    printer out = {.vocabulary = fopen(words[2], "rb")};
    for (size_t n = 0; n < length; n++) {
        prompt[n] = strtoll(words[FIRST_TOKEN + n], NULL, 10);
        print_token(out.vocabulary, prompt[n]);
    }

    fw_error error;
    fw_model *model = fw_model_load(words[1], &(fw_load_options){.device = words[3]}, &error);
    fw_instance *instance = model ? fw_instance_new(model, &error) : NULL;
    fw_generation generation = {.prompt = prompt,
                                .prompt_length = length,
                                .max_new_tokens = strtoul(words[4], NULL, 10),
                                .seed = (uint64_t)time(NULL),
                                .on_token = on_token,
                                .state = &out};
    double start = seconds();
    bool is_done = instance && fw_instance_generate(instance, &generation, &error);

    puts("");
    fflush(stdout);
    if (!is_done) {
        fprintf(stderr, "%s\n", error.message);
    } else if (out.count > 1) {
        fprintf(stderr, "%.1f ms for the first token, and %.3f ms for each later one\n",
                1e3 * (out.first - start), 1e3 * (out.last - out.first) / (out.count - 1));
    }
    fw_instance_free(instance);
    fw_model_free(model);
    if (out.vocabulary) {
        fclose(out.vocabulary);
    }
    free(prompt);
    return !is_done;
}
