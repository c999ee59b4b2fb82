// Generated code under Microsoft's calling convention, as Windows' own unwinder and stack see it.
#include "check.h"
#include "cpu/executable.h"
#include "cpu/launch.h"
#include "cpu/x64/encode.h"

#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include <string.h>

enum { TRAP_FLAG = 0x100, UNWIND_INFO_AT = 1024, KEPT_VECTORS = 10 };

static uint8_t *put(uint8_t *at, fw_primitive primitive, fw_operand d, fw_operand x, fw_operand y) {
    return at + fw_isa_avx2.emit(&(fw_action){primitive, .immediate = -1, .d = d, .operands = {x, y}}, at);
}

// It calls what its second argument points to, and then overwrites every register that a kernel may use.
static fw_cpu_kernel clobbering_kernel(fw_context *context) {
    uint8_t *code = FW_NEW(context, uint8_t, 2 * UNWIND_INFO_AT);
    const fw_operand none = {0};
    uint8_t *at = put(code, FW_DO_ENTER, none, none, none);
    at = put(at, FW_DO_CALL, none, fw_memory(FW_CONSTANTS, 0), none);
    for (int n = 0; n < FW_GENERAL_REGISTERS; n++) {
        at = put(at, FW_DO_SET_NUMBER, fw_register(n), none, none);
    }
    for (int n = 0; n <= fw_isa_avx2.vector_registers; n++) {
        at = put(at, FW_DO_EQUAL, fw_register(n), fw_register(n), fw_register(n));
    }
    at = put(at, FW_DO_LEAVE, none, none, none);
    fw_function_entry *function = FW_NEW(context, fw_function_entry, 1);
    *function = (fw_function_entry){0, (uint32_t)(at - code), UNWIND_INFO_AT};
    size_t bytes = UNWIND_INFO_AT + (size_t)fw_isa_avx2.describe_prologue(code + UNWIND_INFO_AT);
    const uint8_t *start = fw_executable_copy(context, (fw_bytes){code, bytes}, function, 1);
    return (fw_cpu_kernel){.function = (void (*)(fw_frame *, const void *))start,
                           .code_bytes = function->end};
}

static struct {
    uintptr_t begin, end;
    CONTEXT caller;
    int steps, mismatches;
    const void *argument;
} seen;

static bool is_as_caller_left_it(const CONTEXT *c) {
    const CONTEXT *w = &seen.caller;
    return c->Rip == w->Rip && c->Rsp == w->Rsp && c->Rbx == w->Rbx && c->Rbp == w->Rbp && c->Rsi == w->Rsi &&
           c->Rdi == w->Rdi && !memcmp(&c->R12, &w->R12, 4 * sizeof c->R12) &&
           !memcmp(&c->Xmm6, &w->Xmm6, KEPT_VECTORS * sizeof c->Xmm6);
}

static LONG unwind_each_step(EXCEPTION_POINTERS *exception) {
    if (exception->ExceptionRecord->ExceptionCode != EXCEPTION_SINGLE_STEP) {
        return EXCEPTION_CONTINUE_SEARCH;
    }
    CONTEXT now = *exception->ContextRecord;
    if (now.Rip == seen.begin) {
        seen.caller = now;
        seen.caller.Rip = *(const DWORD64 *)now.Rsp;
        seen.caller.Rsp += sizeof now.Rip;
    }
    bool has_returned = seen.steps && now.Rip == seen.caller.Rip;
    if (now.Rip >= seen.begin && now.Rip < seen.end) {
        DWORD64 base = 0;
        DWORD64 frame = 0;
        void *data = NULL;
        RUNTIME_FUNCTION *function = RtlLookupFunctionEntry(now.Rip, &base, NULL);
        if (function) {
            RtlVirtualUnwind(UNW_FLAG_NHANDLER, base, now.Rip, function, &now, &data, &frame, NULL);
        }
        seen.steps++;
        seen.mismatches += !is_as_caller_left_it(&now);
    }
    seen.mismatches += has_returned && !is_as_caller_left_it(&now);
    exception->ContextRecord->EFlags &= ~TRAP_FLAG;
    exception->ContextRecord->EFlags |= has_returned ? 0 : TRAP_FLAG;
    return EXCEPTION_CONTINUE_EXECUTION;
}

static void note_argument(fw_frame *frame) {
    seen.argument = frame;
}

TEST(the_callers_registers_are_found_at_every_instruction_and_come_back) {
    if (!__builtin_cpu_supports("avx2")) {
        check_skip("this processor lacks AVX2");
    }
    fw_cpu_kernel kernel = clobbering_kernel(context);
    seen.begin = (uintptr_t)kernel.function;
    seen.end = seen.begin + kernel.code_bytes;
    fw_lane_function *callee = note_argument;
    fw_frame *frame = FW_NEW(context, fw_frame, 1);
    void *handler = AddVectoredExceptionHandler(true, unwind_each_step);
    __builtin_ia32_writeeflags_u64(__builtin_ia32_readeflags_u64() | TRAP_FLAG);
    kernel.function(frame, (const void *)&callee);
    RemoveVectoredExceptionHandler(handler);
    CHECK_THAT(seen.steps > 60 && !seen.mismatches, "%d of %d steps were wrong", seen.mismatches, seen.steps);
    CHECK(seen.argument == frame);
}

static void look_at_stack(fw_frame *frame, const void *is_committed) {
    *(bool *)is_committed = (void *)frame >= ((const NT_TIB *)NtCurrentTeb())->StackLimit;
}

// A stack grows only by touching the page below it, so a frame of many pages needs a probe.
TEST(a_large_frame_lies_in_committed_stack) {
    bool is_committed = false;
    fw_kernel empty = {0};
    fw_cpu_kernel kernel = {&empty, look_at_stack, &is_committed, .frame_bytes = 600 << 10};
    fw_cpu_run_points(&(fw_cpu_work){&kernel, &(fw_launch){0}, 0}, 0, 1, 1, 0);
    CHECK(is_committed);
}
