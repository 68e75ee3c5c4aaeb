/*
 * The step from a frame to its caller. On x86-64 it follows a rule that is derived once from the unwind tables. On
 * other processors glibc's backtrace() lists the frames, about thirty times more slowly.
 */
#ifndef STOWAGE_STACK_UNWIND_H
#define STOWAGE_STACK_UNWIND_H

#include "base/compiler.h"

/* How to find the caller's sp, which DWARF calls the canonical frame address. */
enum cfa_base {
    BASE_UNKNOWN,
    BASE_SP,
    BASE_FP,
    BASE_REALIGNED /* The caller's sp is stored at an offset from fp, and the caller's fp at fp. */
};

struct unwind_rule {
    int32_t offset;
    int16_t fp_offset; /* From the caller's sp to its saved fp, or 0 if fp was not saved. */
    uint8_t base;
};

/* A return address and the rule that holds there. */
struct return_point {
    _Atomic uintptr_t pc;
    struct unwind_rule rule;
};

/* Returns the rule at the return address `pc`. `header` is the module's .eh_frame_hdr, or NULL. */
struct unwind_rule find_unwind_rule(const unsigned char *header, uintptr_t pc);

/* The state of a function at a call: the return address, and the two registers that rules use. */
struct unwind_cursor {
    uintptr_t pc, sp, fp;
};

#ifdef __x86_64__

/* The frame of a function that the program called. It begins with the caller's fp and pc. */
typedef const uintptr_t *entry_frame_t;
#define ENTRY_FRAME ((entry_frame_t)__builtin_frame_address(0))

static inline struct unwind_cursor make_caller_cursor(entry_frame_t entry)
{
    return (struct unwind_cursor){entry[1], (uintptr_t)(entry + 2), entry[0]};
}

/* A cursor at the caller of the function that uses this. It is valid until the enclosing block ends. */
#define CURSOR_AT_CALLER make_caller_cursor(ENTRY_FRAME)

/* Moves `cursor` to the caller. Returns false if `rule` is unknown or gives an implausible frame. */
ALWAYS_INLINE bool unwind_step(struct unwind_cursor *cursor, struct unwind_rule rule)
{
    const uintptr_t max_frame_size = (uintptr_t)1 << 36;
    uintptr_t sp = cursor->sp + (uintptr_t)rule.offset;
    if (rule.base != BASE_SP) {
        if (rule.base == BASE_UNKNOWN || cursor->fp - cursor->sp > max_frame_size)
            return false;
        sp = cursor->fp + (uintptr_t)rule.offset;
        if (rule.base == BASE_REALIGNED) {
            sp = *(const uintptr_t *)sp;
            cursor->fp = *(const uintptr_t *)cursor->fp;
        }
        if (sp - cursor->sp > max_frame_size)
            return false;
    }
    /* Reading the return address instead of an fp that was not saved avoids a branch. */
    uintptr_t saved = *(const uintptr_t *)(sp + (uintptr_t)(rule.fp_offset ? rule.fp_offset : -8));
    cursor->fp = rule.fp_offset ? saved : cursor->fp;
    cursor->pc = ((const uintptr_t *)sp)[-1];
    cursor->sp = sp;
    return true;
}

#else

#include <execinfo.h>

#define BACKTRACE_DEPTH 64

/* Here `sp` points to the next of a list of return addresses, and `fp` to the list's end. */
ALWAYS_INLINE bool unwind_step(struct cursor *cursor, struct rule rule)
{
    if (rule.base == BASE_UNKNOWN || cursor->sp >= cursor->fp)
        return false;
    cursor->pc = (uintptr_t)*(void *const *)cursor->sp;
    cursor->sp += sizeof(void *);
    return true;
}

ALWAYS_INLINE struct cursor make_backtrace_cursor(void **list)
{
    int count = backtrace(list, BACKTRACE_DEPTH);
    return (struct cursor){count > 1 ? (uintptr_t)list[1] : 0, (uintptr_t)(list + 2), (uintptr_t)(list + count)};
}

#define CURSOR_AT_CALLER make_backtrace_cursor((void *[BACKTRACE_DEPTH]){0})

#endif

#endif
