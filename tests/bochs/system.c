// Just enough of Linux to run one static test program, on one thread, on Bochs's bare machine. Booting a real
// Linux there would take longer than the tests do. A fault has no handler, so it stops the machine.
#include <asm/prctl.h>
#include <cpuid.h>
#include <elf.h>
#include <errno.h>
#include <stddef.h>
#include <sys/syscall.h>

// `run` loads the program's file, and its one argument, at the first two of these addresses.
enum { FILE_AT = 0x2000000, ARGUMENT_AT = 0x1800000, STACK_AT = 0x5f00000 };
enum { HEAP_AT = 0x6000000, PAGES_AT = 0x20000000, MEMORY_END = 0x3f000000, PAGE = 4096 };

// A system call keeps every register but RAX, RCX and R11, and must not write below the program's stack.
__asm__(".section .text.startup, \"ax\"\n"
        "    jmp start\n"
        "enter:\n"
        "    mov %rsp, 0x1f0000; mov $0x1f0000, %esp\n"
        "    push %r11; push %rcx; push %rdi; push %rsi; push %rdx; push %r8; push %r9; push %r10\n"
        "    mov %rax, %rcx; call serve\n"
        "    pop %r10; pop %r9; pop %r8; pop %rdx; pop %rsi; pop %rdi; pop %rcx; popf\n"
        "    mov 0x1f0000, %rsp; jmp *%rcx\n"
        ".text");
extern char enter[];

static void send(int port, const char *text, size_t count) {
    __asm__ volatile("rep outsb" : "+S"(text), "+c"(count) : "d"(port) : "memory");
}

static void set_register(unsigned number, uint64_t value) {
    __asm__ volatile("wrmsr" ::"c"(number), "a"((unsigned)value), "d"((unsigned)(value >> 32)));
}

static uint64_t cleared(uint64_t start, uint64_t bytes) {
    uint64_t at = start;
    __asm__ volatile("rep stosb" : "+D"(at), "+c"(bytes) : "a"(0) : "memory");
    return start;
}

static uint64_t heap_end = HEAP_AT, pages_end = PAGES_AT, seconds;
static struct {
    uint64_t start, bytes;
} freed[1024];

// Pages of generated code are never used again, since Bochs may go on running the instructions that they
// held.
static char was_protected[MEMORY_END / PAGE];

// Pages that were given back serve only a request of the same size.
static long map(uint64_t bytes) {
    for (size_t n = 0; n < sizeof freed / sizeof *freed; n++) {
        if (freed[n].bytes == bytes) {
            freed[n].bytes = 0;
            return (long)cleared(freed[n].start, bytes);
        }
    }
    return pages_end + bytes > MEMORY_END ? -ENOMEM : (long)((pages_end += bytes) - bytes);
}

static long unmap(uint64_t start, uint64_t bytes) {
    for (size_t n = 0; n < sizeof freed / sizeof *freed && !was_protected[start / PAGE]; n++) {
        if (!freed[n].bytes) {
            freed[n].start = start;
            freed[n].bytes = bytes;
            break;
        }
    }
    return 0;
}

static long move_heap_end(uint64_t end) {
    if (end >= HEAP_AT && end < PAGES_AT) {
        cleared(heap_end, end > heap_end ? end - heap_end : 0);
        heap_end = end;
    }
    return (long)heap_end;
}

enum { CONSOLE = 0xe9, POWER = 0x8900, FS_BASE = 0xc0000100, STAR = 0xc0000081, LSTAR = 0xc0000082 };

enum { TILE_DATA = 18 };

long serve(uint64_t a, uint64_t b, uint64_t c, long call) {
    uint64_t whole_pages = (b + PAGE - 1) / PAGE * PAGE;
    switch (call) {
    case SYS_write: send(CONSOLE, (const char *)b, c); return (long)c;
    case SYS_brk: return move_heap_end(a);
    case SYS_mmap: return map(whole_pages);
    case SYS_munmap: return unmap(a, whole_pages);
    case SYS_mprotect: was_protected[a / PAGE] = 1; return 0;
    case SYS_madvise:
    case SYS_rt_sigaction:
    case SYS_rt_sigprocmask: return 0;
    case SYS_arch_prctl:
        if (a == ARCH_SET_FS) {
            set_register(FS_BASE, b);
            return 0;
        }
        return a == ARCH_REQ_XCOMP_PERM && b == TILE_DATA && PERMITS_AMX ? 0 : -EINVAL;
    case SYS_clock_gettime: *(uint64_t *)cleared(b, 16) = ++seconds; return 0;
    case SYS_exit_group:
        send(CONSOLE, a ? "failed\n" : "passed\n", 7);
        send(POWER, "Shutdown", 8);
        return 0;
    default: return -ENOSYS;
    }
}

void start(void) {
    enum { VECTORS_AND_TILES = 0x600e7 };
    unsigned bits[4];
    __cpuid_count(0xd, 0, bits[0], bits[1], bits[2], bits[3]);
    __asm__ volatile("xsetbv" ::"c"(0), "a"(bits[0] & VECTORS_AND_TILES), "d"(0));
    set_register(STAR, UINT64_C(8) << 32);
    set_register(LSTAR, (uint64_t)enter);

    const Elf64_Ehdr *file = (const void *)FILE_AT;
    const Elf64_Phdr *parts = (const void *)(FILE_AT + file->e_phoff);
    for (int n = 0; n < file->e_phnum; n++) {
        uint64_t to = parts[n].p_vaddr;
        uint64_t from = FILE_AT + parts[n].p_offset;
        uint64_t bytes = parts[n].p_type == PT_LOAD ? parts[n].p_filesz : 0;
        __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(bytes)::"memory");
    }

    // The arguments, no environment, and what the C library needs to know.
    const uint64_t words[] = {2,        ARGUMENT_AT,   ARGUMENT_AT, 0,    0,         AT_PHDR, (uint64_t)parts,
                              AT_PHNUM, file->e_phnum, AT_PAGESZ,   PAGE, AT_RANDOM, FILE_AT, AT_NULL};
    for (size_t n = 0; n < sizeof words / sizeof *words; n++) {
        ((volatile uint64_t *)STACK_AT)[n] = words[n];
    }
    __asm__ volatile("mov %%rdi, %%rsp; jmp *%%rsi" ::"D"((uint64_t)STACK_AT), "S"(file->e_entry), "d"(0));
}
