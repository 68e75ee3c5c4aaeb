/* Labels: changing the allocation group of a live block, and formatting labels. */
#include <stdarg.h>
#include <stdio.h>
#include <stowage/alloc.h>
#include <stowage/leaks.h>

#include "block/block.h"
#include "tag/tag.h"

static bool rewrite_header(block_t block, struct allocation_group *group, struct failure *failure)
{
    const struct record *record = get_block_record(block);
    const char *label = load_relaxed(&group->label);
    if (is_block_adopted(block) || label == load_relaxed(&load_relaxed(&record->group)->label))
        return true;
    group->pending_uses++;
    bool is_written = rewrite_block_header(block, label, get_ref_count(load_relaxed(&record->state)), failure);
    if (is_written)
        backend_annotate(&get_block_pool(block)->backend, get_block_data(block), get_record_size(record), label);
    group->pending_uses--;
    return is_written;
}

/* Moves `block` to the group for `group_key`, and ends the record update that the caller began. */
static stow_status move_block_to_group(block_t block, struct group_key group_key, const char *action)
{
    struct record *record = get_block_record(block);
    struct thread_heap *heap = get_thread_heap();
    struct allocation_group *group = heap ? get_group_by_key(heap, group_key) : NULL;
    struct failure failure;
    bool is_moved = group ? rewrite_header(block, group, &failure) : set_metadata_failure(&failure);
    if (group && is_moved) {
        struct allocation_group *old_group = load_relaxed(&record->group);
        add_to_totals(&group->allocated, get_record_size(record));
        store_release(&record->group, group);
        record_group_release(old_group, heap, get_record_size(record));
    }
    stow_status status = is_moved ? STOW_OK
                                  : set_last_error(failure.status, "%s of \"%.200s\" failed: %s", action,
                                                   load_relaxed(&load_relaxed(&record->group)->label), failure.cause);
    end_record_update(record);
    return status;
}

static void notify_label_change(const void *data, const char *label)
{
    if (get_interceptor())
        get_interceptor()->on_label_change(data, label);
}

static stow_status relabel_block(struct found_block *found, const char *label, struct location site)
{
    begin_record_update(get_block_record(found->block));
    /* Verify first, because rewriting the header would hide its corruption. */
    stow_status status = is_block_adopted(found->block) ? STOW_OK : verify_block_during_update(found, "relabel", site);
    if (status != STOW_OK)
        return status;
    struct group_key group_key = get_group_key(load_acquire(&get_block_record(found->block)->group));
    group_key.label = label;
    if ((status = move_block_to_group(found->block, group_key, "relabel")) == STOW_OK)
        notify_label_change(found->data, label);
    return status;
}

stow_status stow_relabel(const void *ptr, const char *label)
{
    struct found_block found;
    stow_status status = find_block_by_start(ptr, "relabel", CALLER_LOCATION, &found);
    return status == STOW_OK ? relabel_block(&found, label, CALLER_LOCATION) : status;
}

static bool has_label(const stow_record *block, const char *label)
{
    return strcmp(block->label, label ? label : block->site) == 0;
}

void stow_label(const void *ptr, const char *label)
{
    stow_record block;
    struct found_block found;
    if (!stow_lookup(ptr, &block)) {
        if (ptr && get_interceptor())
            get_interceptor()->label_mapping(ptr, label);
        return;
    }
    if (has_label(&block, label))
        return;
    bool has_record = find_live_block(ptr, &found);
    if (!has_record && relabel_tagged_block(block.data, label)) {
        notify_label_change(block.data, label);
        return;
    }
    /* Another thread may be promoting the tagged block. The second stow_lookup() waits for it to finish. */
    if (has_record || (stow_lookup(ptr, NULL) && find_live_block(ptr, &found)))
        relabel_block(&found, label, CALLER_LOCATION);
}

stow_status stow_keep(const void *ptr)
{
    struct found_block found;
    stow_status status = find_block_by_start(ptr, "keep", CALLER_LOCATION, &found);
    if (status != STOW_OK)
        return status;
    begin_record_update(get_block_record(found.block));
    struct group_key group_key = get_group_key(load_acquire(&get_block_record(found.block)->group));
    group_key.kept = true;
    return move_block_to_group(found.block, group_key, "keep");
}

/*
 * Programs call stow_labelf() in loops, so it formats the most common conversions itself: "level %d" takes about 320
 * instructions, and snprintf alone about 740. A recurring label also gets a recurring address, so that an allocation
 * finds its group without hashing the string.
 */

static constexpr size_t MAX_DECIMAL_LENGTH = sizeof "-18446744073709551615";

/* A label being formatted. One conversion may exceed SHORT_LABEL_CAPACITY by up to MAX_DECIMAL_LENGTH. */
struct short_label {
    char text[SHORT_LABEL_CAPACITY + MAX_DECIMAL_LENGTH];
    size_t length;
};

static void append_number(struct short_label *label, uint64_t number, bool is_signed)
{
    if (is_signed && (int64_t)number < 0) {
        label->text[label->length++] = '-';
        number = 0 - number;
    }
    label->length++;
    for (uint64_t remaining = number; remaining >= 10; remaining /= 10)
        label->length++;
    char *digit = label->text + label->length;
    do
        *--digit = (char)('0' + number % 10);
    while ((number /= 10) > 0);
}

/* Appends the conversion at `specifier`, which follows a '%'. Returns its last character, or NULL if unsupported. */
static const char *append_conversion(struct short_label *label, const char *specifier, va_list *arguments)
{
    if (*specifier == 's') {
        const char *text = va_arg(*arguments, const char *);
        while (text && *text && label->length < SHORT_LABEL_CAPACITY)
            label->text[label->length++] = *text++;
        return text ? specifier : NULL;
    }
    bool is_wide = *specifier == 'l' || *specifier == 'z';
    specifier += is_wide;
    if (*specifier == 'u')
        append_number(label, is_wide ? va_arg(*arguments, size_t) : va_arg(*arguments, unsigned), false);
    else if (*specifier == 'd' || *specifier == 'i')
        append_number(label, (uint64_t)(is_wide ? va_arg(*arguments, long) : va_arg(*arguments, int)), true);
    else
        return NULL;
    return specifier;
}

/* Returns false if the label is too long, or `format` needs more than %s, %d, %i and %u with optional l or z. */
static bool format_short_label(struct short_label *label, const char *format, va_list *arguments)
{
    for (; *format && label->length < SHORT_LABEL_CAPACITY; format++) {
        if (*format != '%')
            label->text[label->length++] = *format;
        else if (!(format = append_conversion(label, format + 1, arguments)))
            return false;
    }
    return label->length < SHORT_LABEL_CAPACITY;
}

/* `text` must be readable for SHORT_LABEL_CAPACITY bytes. The hash maps consecutive numbers to different slots. */
static const char *store_short_label(struct thread_heap *heap, const char *text, size_t length)
{
    size_t hash = 0;
    for (size_t i = 0; i < length; i++)
        hash = hash * 11 + (unsigned char)text[i];
    char *slot = heap->short_labels[hash % COUNT_OF(heap->short_labels)];
    memcpy(slot, text, SHORT_LABEL_CAPACITY);
    slot[length] = '\0';
    return slot;
}

[[gnu::noinline, gnu::format(printf, 2, 0)]]
static const char *format_label_with_vsnprintf(struct thread_heap *heap, const char *format, va_list arguments)
{
    /* Not `heap->long_label`, which may be one of `arguments`. The extra bytes make truncation detectable. */
    char buffer[LABEL_CAPACITY + 4];
    int length = vsnprintf(buffer, sizeof buffer, format, arguments);
    if (length < 0)
        return format;
    if (length < SHORT_LABEL_CAPACITY)
        return store_short_label(heap, buffer, (size_t)length);
    if (truncate_with_ellipsis(buffer, heap->long_label, sizeof heap->long_label) == buffer)
        memcpy(heap->long_label, buffer, (size_t)length + 1);
    return heap->long_label;
}

const char *stow_labelf(const char *format, ...)
{
    struct thread_heap *heap = get_thread_heap();
    if (!heap || !format)
        return format ? format : "";
    struct short_label label = {};
    va_list arguments;
    va_start(arguments, format);
    bool is_short = format_short_label(&label, format, &arguments);
    va_end(arguments);
    if (likely(is_short))
        return store_short_label(heap, label.text, label.length);
    va_start(arguments, format);
    const char *text = format_label_with_vsnprintf(heap, format, arguments);
    va_end(arguments);
    return text;
}
