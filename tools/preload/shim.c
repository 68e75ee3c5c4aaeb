/*
 * libstowage_all.so.1: the symbols that interpose on libc and the GPU runtimes. Each is a stub that jumps to its hook
 * in libstowage, where all of the logic is. src/intercept/hooks.h lists them.
 */
#include <cpuid.h>
#include <dlfcn.h>
#include <stdatomic.h>

#include "intercept/hooks.h"

#define STRINGIFY(value) #value
#define EXPAND_TO_STRING(macro) STRINGIFY(macro)

#ifdef __CET__
#define BRANCH_TARGET "endbr64\n"
#else
#define BRANCH_TARGET ""
#endif

#define AS_OFFSET(symbol, hook) ".set .Lhook_" #symbol ", .Lnext_offset; .set .Lnext_offset, .Lnext_offset + 8\n"
#define AS_STUB(symbol, hook) "define_stub " #symbol "\n"
#define AS_GPU_STUB(symbol, operation) "define_gpu_stub " #symbol "\n"

/* Read by the step trampolines: the stack space for the vector registers, and whether xsave can store them. */
[[gnu::used]] static _Atomic size_t vector_state_size;
[[gnu::used]] static _Atomic bool has_xsave;

[[gnu::visibility("hidden")]] extern char gpu_trampolines[], step_trampolines[];

/* clang-format off */
__asm__(
    ".pushsection .text\n"
    ".set .Lnext_offset, 0\n"
    FOR_EACH_HOOK(AS_OFFSET)

    /* `instruction` is jmp or call. %r11 is the only register that never holds an argument. */
    ".macro enter_hook instruction, symbol\n"
    "    mov stowage_private_core@GOTPCREL(%rip), %r11\n"
    "    \\instruction *.Lhook_\\symbol(%r11)\n"
    ".endm\n"

    ".macro begin_export symbol\n"
    "    .globl \\symbol; .type \\symbol, @function; .balign 16\n"
    "\\symbol: .cfi_startproc\n"
         BRANCH_TARGET
    ".endm\n"

    ".macro end_export symbol\n"
    "    .cfi_endproc; .size \\symbol, . - \\symbol\n"
    ".endm\n"

    ".macro define_stub symbol\n"
    "    begin_export \\symbol\n"
    "    enter_hook jmp, \\symbol\n"
    "    end_export \\symbol\n"
    ".endm\n"
    FOR_EACH_LIBC_HOOK(AS_STUB)
    FOR_EACH_ALIAS_HOOK(AS_STUB)
    FOR_EACH_TOOL_HOOK(AS_STUB)

    /*
     * The search scope of these functions depends on their return address, so the stub must jump to glibc's
     * function. The hook receives that address as a fourth argument, and returns a struct loader_redirect in %rax
     * and %rdx.
     */
    ".irp symbol, dlopen, dlmopen, dlsym\n"
    "    begin_export \\symbol\n"
    "    mov (%rsp), %rcx\n"
    "    sub $24, %rsp; .cfi_adjust_cfa_offset 24\n"
    "    mov %rsi, (%rsp); mov %rdx, 8(%rsp)\n"
    "    enter_hook call, \\symbol\n"
    "    mov %rdx, %r11; mov (%rsp), %rsi; mov 8(%rsp), %rdx\n"
    "    add $24, %rsp; .cfi_adjust_cfa_offset -24\n"
    "    test %r11, %r11; jz 1f\n"
    "    mov %rax, %rdi; jmp *%r11\n"
    "1:  ret\n"
    "    end_export \\symbol\n"
    ".endr\n"

    /* A GPU function has at most five arguments, so the sixth, %r9, is free to carry the index of the stub. */
    ".set .Lgpu_index, 0\n"
    ".macro enter_gpu_hook\n"
    "    mov $.Lgpu_index, %r9d; jmp .Lgpu_call\n"
    "    .set .Lgpu_index, .Lgpu_index + 1\n"
    ".endm\n"

    ".macro define_gpu_stub symbol\n"
    "    begin_export \\symbol\n"
    "    enter_gpu_hook\n"
    "    end_export \\symbol\n"
    ".endm\n"
    FOR_EACH_GPU_FUNCTION(AS_GPU_STUB)

    ".balign 16\n"
    "gpu_trampolines: .cfi_startproc\n"
    ".rept " EXPAND_TO_STRING(GPU_TRAMPOLINE_COUNT) "\n"
         BRANCH_TARGET
    "    enter_gpu_hook\n"
    "    .balign 16\n"
    ".endr\n"
    ".Lgpu_call:\n"
    "    enter_hook jmp, gpu_call\n"
    ".cfi_endproc\n"

    /*
     * The type of the --step-on function is unknown, so every register that can hold an argument is saved. The xsave
     * mask 0x46 selects the SSE, AVX and AVX-512 parts of the first sixteen vector registers. xrstor requires the
     * 64-byte header at offset 512 to have been zeroed.
     */
    ".balign 16\n"
    "step_trampolines: .cfi_startproc\n"
    ".set .Lstep_index, 0\n"
    ".rept " EXPAND_TO_STRING(STEP_TRAMPOLINE_COUNT) "\n"
         BRANCH_TARGET
    "    mov $.Lstep_index, %r11d; jmp 1f; .balign 16\n"
    "    .set .Lstep_index, .Lstep_index + 1\n"
    ".endr\n"
    "1:  push %rbp; .cfi_adjust_cfa_offset 8; .cfi_offset %rbp, -16\n"
    "    mov %rsp, %rbp; .cfi_def_cfa_register %rbp\n"
    ".irp name, rax, rdi, rsi, rdx, rcx, r8, r9, r10\n"
    "    push %\\name\n"
    ".endr\n"
    "    sub vector_state_size(%rip), %rsp; and $-64, %rsp\n"
    "    lea 512(%rsp), %rdi; xor %eax, %eax; mov $8, %ecx; rep stosq\n"
    "    mov %r11, %rdi; mov $0x46, %eax; xor %edx, %edx\n"
    "    cmpb $0, has_xsave(%rip); je 2f\n"
    "    xsave (%rsp)\n"
    "    enter_hook call, step_call\n"
    "    mov %rax, %r11; mov $0x46, %eax; xor %edx, %edx; xrstor (%rsp); jmp 3f\n"
    "2:  fxsave (%rsp)\n"
    "    enter_hook call, step_call\n"
    "    mov %rax, %r11; fxrstor (%rsp)\n"
    "3:  lea -64(%rbp), %rsp\n"
    ".irp name, r10, r9, r8, rcx, rdx, rsi, rdi, rax\n"
    "    pop %\\name\n"
    ".endr\n"
    "    pop %rbp; .cfi_def_cfa %rsp, 8; .cfi_restore %rbp\n"
    "    jmp *%r11\n"
    ".cfi_endproc\n"
    ".popsection");
/* clang-format on */

static_assert(TRAMPOLINE_SIZE == 16, "the assembly aligns each trampoline to 16 bytes");

static void *get_gpu_trampoline(size_t index)
{
    return gpu_trampolines + index * TRAMPOLINE_SIZE;
}

static void measure_vector_state(void)
{
    unsigned size = 0, offset = 0, features = 0, unused;
    __get_cpuid(1, &unused, &unused, &features, &unused);
    /* State component 6 is the AVX-512 part. Without it, the saved state ends within 1,024 bytes. */
    __get_cpuid_count(0xd, 6, &size, &offset, &unused, &unused);
    atomic_store_explicit(&has_xsave, (features & bit_OSXSAVE) != 0, memory_order_relaxed);
    atomic_store_explicit(&vector_state_size, size ? offset + size : 1024, memory_order_release);
}

static void *get_step_trampoline(size_t index)
{
    if (atomic_load_explicit(&vector_state_size, memory_order_acquire) == 0)
        measure_vector_state();
    return step_trampolines + index * TRAMPOLINE_SIZE;
}

static dlsym_function *get_real_dlsym(void)
{
    static _Atomic(dlsym_function *) cache;
    dlsym_function *function = atomic_load_explicit(&cache, memory_order_relaxed);
    if (!function) {
        function = (dlsym_function *)dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
        /* RTLD_NEXT finds nothing if the program linked the shim after libc. */
        if (!function)
            function = (dlsym_function *)dlvsym(RTLD_DEFAULT, "dlsym", "GLIBC_2.2.5");
        atomic_store_explicit(&cache, function, memory_order_relaxed);
    }
    return function;
}

/* dlsym must see a return address in the shim, so this file is compiled without tail calls. */
static void *find_symbol(void *handle, const char *name)
{
    return get_real_dlsym()(handle, name);
}

/* libstowage has a weak reference to this, which the dynamic loader resolves before the first call to malloc. */
const struct shim stowage_private_shim = {
    .interceptor = &stowage_private_core.interceptor,
    .get_real_dlsym = get_real_dlsym,
    .find_symbol = find_symbol,
    .get_gpu_trampoline = get_gpu_trampoline,
    .get_step_trampoline = get_step_trampoline,
};

/* Called by anchor.c. */
[[gnu::visibility("default")]] void stowage_all_anchor(void)
{
}

/* A preloaded library's constructor runs after those of the program's libraries, unlike that of libstowage. */
[[gnu::constructor]] static void forward_constructor(void)
{
    ((void (*)(const struct shim *))stowage_private_core.hooks[HOOK_constructor])(&stowage_private_shim);
}

[[gnu::destructor]] static void forward_destructor(void)
{
    stowage_private_core.hooks[HOOK_destructor]();
}
