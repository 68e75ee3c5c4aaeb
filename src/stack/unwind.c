/*
 * Derives unwind rules from .eh_frame, as the LSB and DWARF 5 section 6.4 define it. An unwinding library gives the
 * registers of a frame, but not the rule behind them, which is what can be cached for the next call.
 */
#include "stack/unwind.h"

#include <string.h>

#ifdef __x86_64__

/* The DWARF constants are repeated here so that the library builds without libdw. */
enum {
    DW_CFA_nop = 0x00,
    DW_CFA_advance_loc1 = 0x02,
    DW_CFA_advance_loc2 = 0x03,
    DW_CFA_advance_loc4 = 0x04,
    DW_CFA_offset_extended = 0x05,
    DW_CFA_restore_extended = 0x06,
    DW_CFA_undefined = 0x07,
    DW_CFA_same_value = 0x08,
    DW_CFA_register = 0x09,
    DW_CFA_remember_state = 0x0a,
    DW_CFA_restore_state = 0x0b,
    DW_CFA_def_cfa = 0x0c,
    DW_CFA_def_cfa_register = 0x0d,
    DW_CFA_def_cfa_offset = 0x0e,
    DW_CFA_def_cfa_expression = 0x0f,
    DW_CFA_expression = 0x10,
    DW_CFA_offset_extended_sf = 0x11,
    DW_CFA_def_cfa_sf = 0x12,
    DW_CFA_def_cfa_offset_sf = 0x13,
    DW_CFA_val_offset = 0x14,
    DW_CFA_val_offset_sf = 0x15,
    DW_CFA_val_expression = 0x16,
    DW_CFA_GNU_args_size = 0x2e,
    DW_CFA_advance_loc = 0x40,
    DW_CFA_offset = 0x80,
    DW_CFA_restore = 0xc0,

    DW_OP_deref = 0x06,
    DW_OP_breg0 = 0x70,

    DW_EH_PE_absptr = 0x00,
    DW_EH_PE_udata2 = 0x02,
    DW_EH_PE_udata4 = 0x03,
    DW_EH_PE_udata8 = 0x04,
    DW_EH_PE_sdata4 = 0x0b,
    DW_EH_PE_datarel = 0x30
};

#define REGISTER_FP 6
#define REGISTER_SP 7
#define REGISTER_PC 16
#define MAX_SAVED_ROW_COUNT 8

typedef const unsigned char *byte_cursor_t;

/* A row of the call frame table, for the frame pointer and the return address. */
struct cfi_row {
    enum cfa_base base;
    int64_t offset, fp_offset;
    bool is_fp_saved_at_fp, is_fp_undefined, is_pc_undefined;
};

struct cfi_state {
    uintptr_t location, target;
    uint64_t code_factor;
    int64_t data_factor;
    struct cfi_row row, initial, saved_rows[MAX_SAVED_ROW_COUNT];
    unsigned depth;
};

static uint64_t read_integer(byte_cursor_t *cursor, size_t size)
{
    uint64_t value = 0;
    memcpy(&value, *cursor, size);
    *cursor += size;
    return value;
}

static uint64_t read_uleb128(byte_cursor_t *cursor)
{
    uint64_t value = 0;
    for (unsigned shift = 0;; shift += 7) {
        value |= (uint64_t)(**cursor & 0x7f) << (shift & 63);
        if (!(*(*cursor)++ & 0x80))
            return value;
    }
}

static int64_t read_sleb128(byte_cursor_t *cursor)
{
    byte_cursor_t start = *cursor;
    uint64_t value = read_uleb128(cursor);
    size_t bits = 7 * (size_t)(*cursor - start);
    return (int64_t)(bits < 64 && ((*cursor)[-1] & 0x40) ? value | UINT64_MAX << bits : value);
}

/* Ignores the base that `encoding` specifies, which no caller needs. */
static uint64_t read_encoded_value(byte_cursor_t *cursor, unsigned encoding)
{
    static const size_t sizes[8] = {
        [DW_EH_PE_absptr] = 8, [DW_EH_PE_udata2] = 2, [DW_EH_PE_udata4] = 4, [DW_EH_PE_udata8] = 8};
    size_t size = sizes[encoding & 7];
    return size ? read_integer(cursor, size) : read_uleb128(cursor);
}

static void set_cfa_register(struct cfi_row *row, uint64_t number)
{
    row->base = number == REGISTER_SP ? BASE_SP : number == REGISTER_FP ? BASE_FP : BASE_UNKNOWN;
}

/* An `offset` of 0 means that the register is unchanged. */
static void set_register_saved(struct cfi_row *row, uint64_t number, int64_t offset)
{
    if (number == REGISTER_PC)
        row->is_pc_undefined = offset != -8;
    if (number == REGISTER_FP) {
        row->fp_offset = offset;
        row->is_fp_saved_at_fp = row->is_fp_undefined = false;
    }
}

static void set_register_undefined(struct cfi_row *row, uint64_t number)
{
    row->is_fp_undefined |= number == REGISTER_FP;
    row->is_pc_undefined |= number == REGISTER_PC;
}

static void restore_register(struct cfi_state *state, uint64_t number)
{
    set_register_saved(&state->row, number, number == REGISTER_PC ? -8 : state->initial.fp_offset);
}

/* Accepts only the expressions that GCC emits for a realigned frame: "fp + N", optionally dereferenced. */
static bool read_expression(byte_cursor_t *cursor, bool is_dereferenced, int64_t *offset)
{
    uint64_t length = read_uleb128(cursor);
    byte_cursor_t next = *cursor;
    *cursor += length;
    if (length < 2 || *next++ != DW_OP_breg0 + REGISTER_FP)
        return false;
    *offset = read_sleb128(&next);
    return is_dereferenced ? next + 1 == *cursor && *next == DW_OP_deref : next == *cursor;
}

static bool execute_register_instruction(struct cfi_state *state, unsigned code, byte_cursor_t *cursor)
{
    struct cfi_row *row = &state->row;
    uint64_t number = read_uleb128(cursor);
    int64_t offset;
    switch (code) {
    case DW_CFA_def_cfa:
        row->offset = (int64_t)read_uleb128(cursor);
        set_cfa_register(row, number);
        return true;
    case DW_CFA_def_cfa_sf:
        row->offset = read_sleb128(cursor) * state->data_factor;
        set_cfa_register(row, number);
        return true;
    case DW_CFA_def_cfa_register:
        set_cfa_register(row, number);
        return true;
    case DW_CFA_offset_extended:
        set_register_saved(row, number, (int64_t)read_uleb128(cursor) * state->data_factor);
        return true;
    case DW_CFA_offset_extended_sf:
        set_register_saved(row, number, read_sleb128(cursor) * state->data_factor);
        return true;
    case DW_CFA_restore_extended:
        restore_register(state, number);
        return true;
    case DW_CFA_same_value:
        set_register_saved(row, number, 0);
        return true;
    case DW_CFA_register:
    case DW_CFA_val_offset:
    case DW_CFA_val_offset_sf:
        read_uleb128(cursor);
        set_register_undefined(row, number);
        return true;
    case DW_CFA_undefined:
        set_register_undefined(row, number);
        return true;
    case DW_CFA_expression:
    case DW_CFA_val_expression:
        if (read_expression(cursor, false, &offset) && offset == 0 && number == REGISTER_FP &&
            code == DW_CFA_expression) {
            set_register_saved(row, number, 0);
            row->is_fp_saved_at_fp = true;
        } else {
            set_register_undefined(row, number);
        }
        return true;
    default:
        return false;
    }
}

static bool execute_instruction(struct cfi_state *state, byte_cursor_t *cursor)
{
    struct cfi_row *row = &state->row;
    unsigned code = *(*cursor)++, operand = code & 0x3f;
    switch (code > 0x3f ? code - operand : code) {
    case DW_CFA_nop:
        return true;
    case DW_CFA_advance_loc:
        state->location += operand * state->code_factor;
        return true;
    case DW_CFA_advance_loc1:
    case DW_CFA_advance_loc2:
    case DW_CFA_advance_loc4:
        state->location += read_integer(cursor, (size_t)1 << (code - DW_CFA_advance_loc1)) * state->code_factor;
        return true;
    case DW_CFA_offset:
        set_register_saved(row, operand, (int64_t)read_uleb128(cursor) * state->data_factor);
        return true;
    case DW_CFA_restore:
        restore_register(state, operand);
        return true;
    case DW_CFA_def_cfa_offset:
        row->offset = (int64_t)read_uleb128(cursor);
        return true;
    case DW_CFA_def_cfa_offset_sf:
        row->offset = read_sleb128(cursor) * state->data_factor;
        return true;
    case DW_CFA_def_cfa_expression:
        row->base = read_expression(cursor, true, &row->offset) ? BASE_REALIGNED : BASE_UNKNOWN;
        return true;
    case DW_CFA_remember_state:
        if (state->depth == MAX_SAVED_ROW_COUNT)
            return false;
        state->saved_rows[state->depth++] = *row;
        return true;
    case DW_CFA_restore_state:
        if (state->depth == 0)
            return false;
        *row = state->saved_rows[--state->depth];
        return true;
    case DW_CFA_GNU_args_size:
        read_uleb128(cursor);
        return true;
    default:
        return execute_register_instruction(state, code, cursor);
    }
}

static bool execute_instructions(struct cfi_state *state, byte_cursor_t cursor, byte_cursor_t end)
{
    while (cursor < end && state->location <= state->target)
        if (!execute_instruction(state, &cursor))
            return false;
    return true;
}

/* Executes a common information entry, and sets `*encoding` to the address encoding of its FDEs. */
static bool execute_cie(struct cfi_state *state, byte_cursor_t cursor, unsigned *encoding)
{
    uint64_t length = read_integer(&cursor, 4);
    byte_cursor_t end = cursor + length;
    const char *augmentation = (const char *)cursor + 5;
    cursor = (byte_cursor_t)augmentation + strlen(augmentation) + 1;
    state->code_factor = read_uleb128(&cursor);
    state->data_factor = read_sleb128(&cursor);
    if (augmentation[0] != 'z' || read_uleb128(&cursor) != REGISTER_PC)
        return false;
    uint64_t augmentation_size = read_uleb128(&cursor);
    byte_cursor_t instructions = cursor + augmentation_size;
    *encoding = DW_EH_PE_absptr;
    /* Any other augmentation, such as the 'S' of a signal frame, ends unwinding. */
    for (const char *letter = augmentation + 1; *letter; letter++) {
        if (!strchr("RPL", *letter))
            return false;
        unsigned data_encoding = *cursor++;
        if (*letter == 'R')
            *encoding = data_encoding;
        else if (*letter == 'P')
            read_encoded_value(&cursor, data_encoding);
    }
    return execute_instructions(state, instructions, end);
}

static bool execute_fde(struct cfi_state *state, byte_cursor_t cursor)
{
    uint64_t length = read_integer(&cursor, 4);
    byte_cursor_t end = cursor + length, link = cursor;
    unsigned encoding;
    if (length == UINT32_MAX || !execute_cie(state, link - read_integer(&cursor, 4), &encoding))
        return false;
    state->initial = state->row;
    read_encoded_value(&cursor, encoding);
    if (state->target - state->location >= read_encoded_value(&cursor, encoding))
        return false;
    uint64_t augmentation_size = read_uleb128(&cursor);
    return execute_instructions(state, cursor + augmentation_size, end);
}

/* `header` ends in a sorted table of function addresses and FDEs, both relative to `header`. */
static byte_cursor_t find_fde(byte_cursor_t header, uintptr_t address, uintptr_t *start)
{
    byte_cursor_t cursor = header + 4;
    if (header[0] != 1 || header[3] != (DW_EH_PE_datarel | DW_EH_PE_sdata4))
        return NULL;
    read_encoded_value(&cursor, header[1]);
    size_t low = 0, high = read_encoded_value(&cursor, header[2]);
    const int32_t (*table)[2] = (const void *)cursor;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if ((uintptr_t)(header + table[middle][0]) <= address)
            low = middle + 1;
        else
            high = middle;
    }
    if (low == 0)
        return NULL;
    *start = (uintptr_t)(header + table[low - 1][0]);
    return header + table[low - 1][1];
}

/*
 * A coroutine's first frame has a synthetic return address, such as the start of a function. The rule
 * for the byte before that belongs to other code, and may lead off the end of the stack.
 */
static bool is_after_call_instruction(byte_cursor_t code, size_t function_offset)
{
    /* "call rel32", or "call r/m64", which is 0xff /2 and up to five more bytes. */
    bool found = function_offset >= 5 && code[-5] == 0xe8;
    for (size_t length = 2; !found && length <= 7 && length <= function_offset; length++)
        found = *(code - length) == 0xff && (*(code - length + 1) & 0x38) == 0x10;
    return found;
}

struct unwind_rule find_unwind_rule(const unsigned char *header, uintptr_t pc)
{
    /* The call may be its function's last instruction. */
    struct cfi_state state = {.target = pc - 1};
    const struct cfi_row *row = &state.row;
    byte_cursor_t entry = header ? find_fde(header, pc - 1, &state.location) : NULL;
    size_t function_offset = pc - state.location;
    if (!entry || !execute_fde(&state, entry) || !is_after_call_instruction((byte_cursor_t)pc, function_offset) ||
        row->is_pc_undefined || row->is_fp_undefined || row->is_fp_saved_at_fp != (row->base == BASE_REALIGNED) ||
        row->offset != (int32_t)row->offset || row->fp_offset != (int16_t)row->fp_offset ||
        (row->base == BASE_SP && row->offset < 8))
        return (struct unwind_rule){.base = BASE_UNKNOWN};
    return (struct unwind_rule){(int32_t)row->offset, (int16_t)row->fp_offset, (uint8_t)row->base};
}

#else

struct unwind_rule find_unwind_rule(const unsigned char *, uintptr_t)
{
    return (struct unwind_rule){.base = BASE_SP};
}

#endif
