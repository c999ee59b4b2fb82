#include "check.h"

#include "base/dtype.h"
#include "base/map.h"
#include "base/text.h"
#include "base/vector.h"

#include <math.h>
#include <string.h>

TEST(a_map_keeps_every_key_as_it_grows) {
    fw_map map = {0};
    for (uint32_t key = 0; key < 5000; key++) {
        uint32_t *slot = fw_map_slot(context, &map, &key, sizeof key);
        CHECK(*slot == FW_NONE);
        *slot = key * 3;
    }
    for (uint32_t key = 0; key < 6000; key++) {
        CHECK(fw_map_find(&map, &key, sizeof key) == (key < 5000 ? key * 3 : FW_NONE));
    }
}

TEST(a_vector_keeps_its_items_as_it_grows) {
    fw_ids ids = {0};
    for (uint32_t i = 0; i < 1000; i++) {
        FW_PUSH(context, ids, i * 2);
    }
    CHECK(fw_ids_find(&ids, 998) == 499 && fw_ids_find(&ids, 999) == FW_NONE);
    CHECK(fw_ids_include(context, &ids, 4) == 2 && fw_ids_include(context, &ids, 5) == 1000);
}

TEST(text_grows_by_any_amount) {
    fw_text text = {.context = context};
    fw_print(&text, "%5000d", 1);
    fw_print(&text, "%s", "23");
    CHECK(strcmp(fw_text_string(&text) + 4998, " 123") == 0);
}

TEST(every_half_survives_a_trip_through_float) {
    for (uint32_t bits = 0; bits <= UINT16_MAX; bits++) {
        float f16 = fw_f16_to_float((uint16_t)bits);
        float bf16 = fw_bf16_to_float((uint16_t)bits);
        CHECK(isnan(f16) ? isnan(fw_f16_to_float(fw_f16_from_float(f16))) : fw_f16_from_float(f16) == bits);
        CHECK(isnan(bf16) ? isnan(fw_bf16_to_float(fw_bf16_from_float(bf16)))
                          : fw_bf16_from_float(bf16) == bits);
    }
}

TEST(halves_round_to_nearest_even) {
    for (uint16_t below = 0; below < 0x7bff; below++) {
        float middle = (fw_f16_to_float(below) + fw_f16_to_float(below + 1)) / 2;
        CHECK(fw_f16_from_float(middle) == below + below % 2);
        CHECK(fw_f16_from_float(nextafterf(middle, 0)) == below);
        CHECK(fw_f16_from_float(nextafterf(middle, INFINITY)) == below + 1);
    }
}

static void refuse(void *context) {
    fw_fail(context, FW_ERROR_UNSUPPORTED, "no %s", "lowering");
}

TEST(an_attempt_recovers_from_the_failure_it_tolerates) {
    fw_error reason = {0};
    CHECK(!fw_attempt(context, refuse, context, FW_ERROR_UNSUPPORTED, &reason));
    CHECK(strcmp(reason.message, "no lowering") == 0 && fw_context_error(context)->status == FW_OK);
}
