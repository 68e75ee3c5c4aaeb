/* Groups live blocks by their resolved names, for leak reports and for stow_print_records(). */
#include "report/report.h"

#include <inttypes.h>

#include "block/block.h"
#include "debug/debug.h"

constexpr size_t MAX_PRINTED_SUBTOTALS = 4;

/* Among this many of the largest subtotals, those whose stacks differ only in unprinted frames are merged. */
constexpr size_t MAX_MERGED_SUBTOTALS = 256;

constexpr size_t LISTING_CAPACITY = 256 * KIB;

/*
 * The blocks that share a key, which is a pointer and two strings. For an entry of a tally, the key is the space, the
 * label and the location. For a subtotal of an entry, it is the site that has the stack (or NULL), the region and "".
 */
struct tally_entry {
    UT_hash_handle hh;
    size_t allocated_size;
    size_t bytes, count;
    uint64_t first_step, last_step;
    const stow_space *space;
    const struct site *site; /* The site of the first block. */
    char *region;            /* Empty unless every block is in this region. Stored after the key. */

    struct tally_entry *subtotals;
    uint32_t path;
    uint64_t callers_hash; /* In a subtotal: a hash of its region and of the callers that are printed. */

    /* Set only in debug mode. */
    uint64_t first_id, refs;
    struct ref_sites *ref_sites; /* Merged over all blocks. NULL if no block was ever retained. */

    const void *key_pointer;
    char key_strings[];
};

static const char *get_second_key_string(const struct tally_entry *entry)
{
    return strchr(entry->key_strings, '\0') + 1;
}

/* Copies `string` and its terminator to offset `length` of `key`, and returns the new length. */
static size_t append_key_string(char *key, size_t length, const char *string)
{
    size_t copied_length = strnlen(string, SITE_CAPACITY - 1);
    memcpy(key + length, string, copied_length);
    key[length + copied_length] = '\0';
    return length + copied_length + 1;
}

static struct tally_entry *create_entry(struct tally_entry **table, const char *key, size_t key_length,
                                        const stow_record *block)
{
    size_t size = offsetof(struct tally_entry, key_pointer) + key_length + strlen(block->region) + 1;
    struct tally_entry *entry = allocate_metadata(size);
    if (!entry)
        return nullptr;
    char *stored_key = memcpy((char *)entry + offsetof(struct tally_entry, key_pointer), key, key_length);
    append_key_string(stored_key, key_length, block->region);
    entry->allocated_size = size;
    entry->space = block->space;
    entry->site = get_record_site(block);
    entry->region = stored_key + key_length;
    entry->first_step = block->step;
    entry->first_id = block->id;
    HASH_ADD_KEYPTR(hh, *table, stored_key, (unsigned)key_length, entry);
    if (IS_IN_HASH_TABLE(entry))
        return entry;
    free_metadata(entry, size);
    return nullptr;
}

/* Adds `block` to the entry of `*table` that has the given key. Returns that entry, or NULL if out of memory. */
static struct tally_entry *add_to_entry(struct tally_entry **table, const stow_record *block, const void *key_pointer,
                                        const char *first_string, const char *second_string)
{
    char key[sizeof key_pointer + 2 * SITE_CAPACITY];
    memcpy(key, (const void *)&key_pointer, sizeof key_pointer);
    size_t key_length = append_key_string(key, append_key_string(key, sizeof key_pointer, first_string), second_string);
    struct tally_entry *entry;
    HASH_FIND(hh, *table, key, (unsigned)key_length, entry);
    if (!entry && !(entry = create_entry(table, key, key_length, block)))
        return nullptr;
    entry->bytes += block->size;
    entry->count++;
    entry->first_step = min_size(entry->first_step, block->step);
    entry->last_step = max_size(entry->last_step, block->step);
    if (strcmp(entry->region, block->region) != 0)
        entry->region[0] = '\0';
    return entry;
}

static void remove_entry(struct tally_entry **table, struct tally_entry *entry)
{
    while (entry->subtotals)
        remove_entry(&entry->subtotals, entry->subtotals);
    HASH_DELETE(hh, *table, entry);
    free_metadata(entry->ref_sites, sizeof *entry->ref_sites);
    free_metadata(entry, entry->allocated_size);
}

static void merge_ref_sites(struct tally_entry *entry, const stow_record *block)
{
    struct ref_sites first = {0};
    entry->first_id = min_size(entry->first_id, block->id);
    entry->refs += block->refs;
    collect_ref_sites(block->id, entry->ref_sites ? entry->ref_sites : &first);
    if (first.count > 0 && (entry->ref_sites = allocate_metadata(sizeof first)))
        *entry->ref_sites = first;
}

void add_to_tally(struct tally *tally, const stow_record *block, uint32_t path)
{
    tally->bytes += block->size;
    tally->count++;
    if (tally->grouping == TALLY_TOTAL_ONLY)
        return;
    const struct site *site = get_record_site(block);
    struct resolved_site name = resolve_site_name(site, block->label);
    bool by_site = tally->grouping == TALLY_BY_SITE;
    struct tally_entry *entry =
        add_to_entry(&tally->entries, block, block->space, name.label, by_site ? name.location : "");
    if (!entry || !by_site)
        return;
    if (path && (!entry->path || path < entry->path))
        entry->path = path;
    if (tally->is_brief)
        return;
    add_to_entry(&entry->subtotals, block, site->stack ? site : nullptr, block->region, "");
    if (get_settings()->debug)
        merge_ref_sites(entry, block);
}

/* Orders by descending bytes. Ties are broken by name, so that the order does not depend on addresses. */
static int compare_entries(const struct tally_entry *a, const struct tally_entry *b)
{
    if (a->bytes != b->bytes)
        return a->bytes > b->bytes ? -1 : 1;
    int order = strcmp(a->key_strings, b->key_strings);
    order = order ? order : strcmp(get_second_key_string(a), get_second_key_string(b));
    return order ? order : strcmp(stow_space_name(a->space), stow_space_name(b->space));
}

static void sort_entries(struct tally_entry **table)
{
    HASH_SORT(*table, compare_entries);
}

/* The buffer is in metadata memory, because the program may be exiting on a fiber's stack. */
static uint64_t hash_printed_callers(const struct tally_entry *subtotal)
{
    constexpr size_t capacity = 4 * KIB;
    char *buffer = allocate_metadata(capacity);
    if (!buffer)
        return (uintptr_t)subtotal;
    struct string_buffer text = make_string_buffer(buffer, capacity);
    format_callers(&text, subtotal->site, 0);
    uint64_t hash = hash_bytes(text.data, text.length);
    free_metadata(buffer, capacity);
    return mix_hash(hash, hash_bytes(subtotal->region, strlen(subtotal->region)));
}

static void merge_identical_subtotals(struct tally_entry **table)
{
    size_t compared_count = 0;
    struct tally_entry *subtotal, *next;
    HASH_ITER (hh, *table, subtotal, next) {
        if (compared_count++ == MAX_MERGED_SUBTOTALS)
            break;
        subtotal->callers_hash = hash_printed_callers(subtotal);
        struct tally_entry *first = *table;
        while (first->callers_hash != subtotal->callers_hash)
            first = first->hh.next;
        if (first != subtotal) {
            first->bytes += subtotal->bytes;
            first->count += subtotal->count;
            remove_entry(table, subtotal);
        }
    }
}

static void format_subtotal(const struct tally_entry *subtotal, const struct tally_entry *entry,
                            struct string_buffer *text)
{
    append_format(text, "\n    ");
    format_block_total(text, subtotal->bytes, subtotal->count);
    if (!entry->region[0] && subtotal->region[0]) {
        append_format(text, " in region ");
        append_quoted(text, subtotal->region);
    } else if (!entry->region[0] && !subtotal->site->stack) {
        append_format(text, " outside every region");
    }
    format_callers(text, subtotal->site, 6);
}

/* Appends the largest subtotals of `entry`. If one subtotal has all the blocks, appends only its callers. */
static void format_subtotals(struct tally_entry *entry, struct string_buffer *text)
{
    if (!entry->subtotals)
        return;
    sort_entries(&entry->subtotals);
    merge_identical_subtotals(&entry->subtotals);
    sort_entries(&entry->subtotals);
    const struct tally_entry *largest = entry->subtotals;
    if (largest->count == entry->count) {
        format_callers(text, largest->site, 4);
        return;
    }
    size_t remaining_bytes = entry->bytes, remaining_count = entry->count, printed_count = 0;
    for (auto subtotal = largest; subtotal && printed_count++ < MAX_PRINTED_SUBTOTALS; subtotal = subtotal->hh.next) {
        format_subtotal(subtotal, entry, text);
        remaining_bytes -= subtotal->bytes;
        remaining_count -= subtotal->count;
    }
    if (remaining_count > 0) {
        append_format(text, "\n    ");
        format_block_total(text, remaining_bytes, remaining_count);
        append_format(text, largest->site->stack ? " from other callers" : " in other regions");
    }
}

static void format_ref_sites(const struct tally_entry *entry, struct string_buffer *text)
{
    if (!entry->ref_sites)
        return;
    append_format(text, "\n    ");
    append_count(text, entry->refs, "reference");
    append_format(text, " left, after %zu from allocation and:", entry->count);
    for (size_t i = 0; i < entry->ref_sites->count; i++) {
        const struct ref_site *site = &entry->ref_sites->sites[i];
        append_format(text, "\n      ");
        if (site->retains > 0)
            append_count(text, site->retains, "retain");
        append_format(text, "%s", site->retains > 0 && site->releases > 0 ? " and " : "");
        if (site->releases > 0)
            append_count(text, site->releases, "release");
        append_format(text, " at ");
        format_report_site(text, site->site);
        format_callers(text, site->site, 8);
    }
}

static void format_holder_path(struct string_buffer *text, uint32_t path, const struct scan_result *scan)
{
    char root[ROOT_NAME_CAPACITY];
    struct holder_path holders;
    format_root_name(scan, path, root);
    get_holder_path(scan, path, &holders);
    append_format(text, ", held by ");
    append_printable(text, root);
    append_format(text, "%s", holders.has_gap ? " > ..." : "");
    for (size_t i = 0; i < holders.count; i++) {
        const struct allocation_group *group = holders.links[i]->allocation_group;
        append_format(text, " > ");
        format_report_label(text, load_relaxed(&group->label), load_relaxed(&group->site));
    }
}

static void format_tally_entry(const struct tally *tally, struct tally_entry *entry, struct string_buffer *text)
{
    const char *label = entry->key_strings;
    append_format(text, "  ");
    format_block_total(text, entry->bytes, entry->count);
    append_format(text, ": ");
    append_quoted(text, label);
    append_format(text, " (");
    append_printable(text, stow_space_name(entry->space));
    append_format(text, ")");
    if (tally->grouping == TALLY_BY_SITE) {
        append_format(text, ", ");
        format_allocation_origin(text, label, entry->site, entry->first_step, entry->last_step, entry->region);
        if (get_settings()->debug)
            append_format(text, ", %sid %" PRIu64, entry->count > 1 ? "first " : "", entry->first_id);
        if (entry->path)
            format_holder_path(text, entry->path, tally->scan);
        format_subtotals(entry, text);
        format_ref_sites(entry, text);
    }
    append_format(text, "\n");
}

bool format_tally(struct tally *tally, struct string_buffer *text, size_t max_entries)
{
    size_t remaining_bytes = tally->bytes, remaining_count = tally->count;
    bool has_omitted_callers = false;
    sort_entries(&tally->entries);
    for (size_t i = 0; tally->entries; i++) {
        struct tally_entry *entry = tally->entries;
        if (i < max_entries) {
            format_tally_entry(tally, entry, text);
            has_omitted_callers |= tally->is_brief && entry->site->stack;
            remaining_bytes -= entry->bytes;
            remaining_count -= entry->count;
        }
        remove_entry(&tally->entries, entry);
    }
    if (remaining_count > 0) {
        append_format(text, "  ");
        format_block_total(text, remaining_bytes, remaining_count);
        append_format(text, " under other labels or sites\n");
    }
    return remaining_count > 0 || has_omitted_callers;
}

/* The state of stow_print_records(). */
struct block_listing {
    const stow_space *space;
    struct string_buffer *block_lines; /* Receives a line for each block. NULL if the blocks are not listed singly. */
    struct tally tally;
};

static bool add_listed_block(const stow_record *block, struct allocation_group *, void *context)
{
    struct block_listing *listing = context;
    struct string_buffer *text = listing->block_lines;
    add_to_tally(&listing->tally, block, 0);
    if (!text)
        return false;
    append_format(text, "  %p: ", block->data);
    format_block_summary(text, block);
    append_format(text, ", ");
    append_count(text, block->refs, "reference");
    append_format(text, "%s%s, ", block->flags & STOW_RECORD_KEPT ? ", kept" : "",
                  block->flags & STOW_RECORD_ADOPTED ? ", adopted" : "");
    format_allocation_origin(text, block->label, get_record_site(block), block->step, block->step, block->region);
    append_format(text, "\n");
    /* Flush before the buffer fills, so that each write of a long listing ends at a line boundary. */
    if (text->length > text->capacity / 2)
        flush_buffer(text);
    return false;
}

static void format_block_listing(struct string_buffer *text, void *context)
{
    struct block_listing *listing = context;
    bool is_grouped = listing->tally.grouping == TALLY_BY_LABEL;
    listing->block_lines = is_grouped ? nullptr : text;
    append_format(text, "live in ");
    append_printable(text, listing->space ? stow_space_name(listing->space) : "all spaces");
    append_format(text, "\n");
    for_each_block(listing->space, ITERATE_CONCURRENT, add_listed_block, listing);
    if (is_grouped)
        format_tally(&listing->tally, text, SIZE_MAX);
    append_format(text, "  total: ");
    format_block_total(text, listing->tally.bytes, listing->tally.count);
    append_format(text, "\n");
}

static size_t list_blocks(FILE *stream, int fd, const stow_space *space, int detail)
{
    struct block_listing listing = {.space = space};
    if (stream || fd >= 0) {
        listing.tally.grouping = detail ? TALLY_TOTAL_ONLY : TALLY_BY_LABEL;
        write_report(stream, fd, LISTING_CAPACITY, format_block_listing, &listing);
    } else {
        for_each_block(space, ITERATE_CONCURRENT, add_listed_block, &listing);
    }
    return listing.tally.count;
}

size_t stow_print_records(FILE *out, const stow_space *space, int detail)
{
    return list_blocks(out, -1, space, detail);
}

size_t stow_print_records_fd(int fd, const stow_space *space, int detail)
{
    return list_blocks(nullptr, fd, space, detail);
}
