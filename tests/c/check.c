#include "check.h"

#include "base/text.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { EXIT_SKIPPED = 77 };

static check_test *first_test;
static check_test **list_end = &first_test;

static struct {
    fw_context *context;
    const char *name, *skipped_because;
} running;

void check_register(check_test *test) {
    *list_end = test;
    list_end = &test->next;
}

void check_fail(const char *file, int line, const char *format, ...) {
    // Printed here, since a guard inside the test may catch the unwinding, and an error holds little text.
    va_list arguments;
    va_start(arguments, format);
    printf("%s:%d: ", file, line);
    vprintf(format, arguments);
    printf("\n");
    va_end(arguments);
    fw_fail(running.context, FW_ERROR_INTERNAL, "a check failed");
}

void check_skip(const char *reason) {
    running.skipped_because = reason;
    fw_fail(running.context, FW_ERROR_UNAVAILABLE, "%s", reason);
}

void check_needs_program(const char *name) {
    const char *command = fw_format(running.context, "command -v %s > /dev/null", name);
    if (!system(command)) { // NOLINT(bugprone-command-processor): the tests name the program.
        return;
    }
    const char *reason = fw_format(running.context, "this machine lacks the program %s", name);
    const char *strict = getenv("FATWOOD_TEST_STRICT");
    CHECK_THAT(!strict || strcmp(strict, "ON") != 0, "%s", reason);
    const char *listing = getenv("FATWOOD_TEST_SKIPS");
    if (listing) {
        FILE *file = fopen(listing, "a");
        CHECK(file && fprintf(file, "%s %s\n", name, running.name) > 0 && fclose(file) == 0);
    }
    check_skip(reason);
}

// SplitMix64.
uint64_t random_bits(uint64_t *state) {
    uint64_t bits = *state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

int64_t random_between(uint64_t *state, int64_t low, int64_t high) {
    return low + (int64_t)(random_bits(state) % (uint64_t)(high - low + 1));
}

double random_real(uint64_t *state, double low, double high) {
    return low + (high - low) * (double)(random_bits(state) >> 11) * 0x1p-53;
}

static uint64_t setting(const char *variable, uint64_t fallback) {
    const char *text = getenv(variable);
    return text ? strtoull(text, NULL, 10) : fallback;
}

typedef struct {
    void (*property)(fw_context *context, uint64_t seed);
    uint64_t seed;
} seeded;

static void run_seeded(void *state) {
    const seeded *one = state;
    one->property(running.context, one->seed);
}

void for_each_seed(uint64_t count, void (*property)(fw_context *context, uint64_t seed)) {
    fw_context *outer = running.context;
    uint64_t first = setting("FATWOOD_TEST_SEED", 0);
    uint64_t end = first + count * setting("FATWOOD_TEST_EFFORT", 1);
    for (seeded one = {property, first}; one.seed < end; one.seed++) {
        running.context = fw_context_new();
        bool holds = fw_guard(running.context, run_seeded, &one);
        fw_error error = *fw_context_error(running.context);
        fw_context_free(running.context);
        running.context = outer;
        if (!holds) {
            fw_fail(outer, error.status, "FATWOOD_TEST_SEED=%" PRIu64 ": %s", one.seed, error.message);
        }
    }
}

static void run_test(void *test) {
    ((const check_test *)test)->run(running.context);
}

int main(int argc, char **argv) {
    (void)setvbuf(stdout, NULL, _IONBF, 0);
    int passed = 0;
    int failed = 0;
    for (check_test *test = first_test; test; test = test->next) {
        if (argc > 1 && !strstr(test->name, argv[1])) {
            continue;
        }
        running.context = fw_context_new();
        running.name = test->name;
        running.skipped_because = NULL;
        if (fw_guard(running.context, run_test, test)) {
            printf("ok      %s\n", test->name);
            passed++;
        } else {
            printf("%s %s: %s\n", running.skipped_because ? "skipped" : "FAILED ", test->name,
                   fw_context_error(running.context)->message);
            failed += !running.skipped_because;
        }
        fw_context_free(running.context);
    }
    if (failed) {
        return 1;
    }
    return passed ? 0 : EXIT_SKIPPED;
}
