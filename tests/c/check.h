// The C tests' harness.
//
//     TEST(a_new_map_is_empty) {
//         CHECK(*fw_map_slot(context, &(fw_map){0}, "key", 3) == FW_NONE);
//     }
//
// Each test has a fresh `context` and runs under its guard, so any `fw_fail` fails that test alone.
// A program runs all its tests, or those whose names contain its first argument.
#ifndef FW_TESTS_CHECK_H
#define FW_TESTS_CHECK_H

#include "base/context.h"

typedef struct check_test {
    const char *name;
    void (*run)(fw_context *context);
    struct check_test *next;
} check_test;

void check_register(check_test *test);

#define TEST(name)                                                   \
    static void test_##name(fw_context *context);                    \
    __attribute__((constructor)) static void register_##name(void) { \
        static check_test test = {#name, test_##name, NULL};         \
        check_register(&test);                                       \
    }                                                                \
    static void test_##name(__attribute__((unused)) fw_context *context)

// These work in any function that a test calls on its own thread.
#define FAIL(...) check_fail(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("expected %s", #condition))
#define CHECK_THAT(condition, ...) ((condition) ? (void)0 : FAIL(__VA_ARGS__))

_Noreturn void check_fail(const char *file, int line, const char *format, ...) FW_PRINTF(3);

// Ends a test that needs what this machine lacks, such as a GPU.
_Noreturn void check_skip(const char *reason);

// Or else it skips, or in CI fails, as tests/outside_programs.py describes.
void check_needs_program(const char *name);

// Seeded random numbers. The state starts as the seed.
uint64_t random_bits(uint64_t *state);
int64_t random_between(uint64_t *state, int64_t low, int64_t high); // Both ends included.
double random_real(uint64_t *state, double low, double high);

// Checks a property for `count` seeds, each with a fresh context, and names the seed that fails.
// FATWOOD_TEST_EFFORT multiplies the count, and FATWOOD_TEST_SEED is the first seed.
void for_each_seed(uint64_t count, void (*property)(fw_context *context, uint64_t seed));

#endif
