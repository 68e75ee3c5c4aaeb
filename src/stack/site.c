/* The table of interned sites. */
#include "stack/stack.h"

#include <dlfcn.h>

/* Bounds the memory of a program that generates file names or line numbers at run time. */
constexpr size_t MAX_SOURCE_SITE_COUNT = 262144;

constexpr unsigned SITE_BUCKET_BITS = 13;
constexpr unsigned SITE_CACHE_BITS = 9;

struct site_entry {
    struct table_entry entry;
    uint64_t hash;
    struct location location; /* The arguments that created the site. `pointer` is NULL if its target can change. */
    struct site site;
    struct code_address addresses[]; /* Followed by `site.text` if there are none. */
};

const struct site other_site = {.text = "another site", .without_stack = &other_site, .file_length = 12};

static table_bucket site_buckets[1 << SITE_BUCKET_BITS];
static _Atomic size_t source_site_count;

/* By the value of a constant `location`, to avoid hashing its file name. */
static _Atomic(const struct site_entry *) site_cache[1 << SITE_CACHE_BITS];

static table_bucket *get_site_bucket(uint64_t hash)
{
    return &site_buckets[hash_to_index(hash, SITE_BUCKET_BITS)];
}

/* Sites with equal 64-bit hashes are the same site. A file name, which users choose, is compared as well. */
static const struct site_entry *find_site(uint64_t hash, enum site_kind kind, const char *file)
{
    FOR_EACH_IN_BUCKET (const struct site_entry, entry, get_site_bucket(hash))
        if (entry->hash == hash && entry->site.kind == kind && (!file || has_site_file(&entry->site, file)))
            return entry;
    return NULL;
}

static struct site_entry *allocate_site(enum site_kind kind, size_t extra_size)
{
    struct site_entry *entry = allocate_metadata(sizeof *entry + extra_size);
    if (entry)
        entry->site = (struct site){.addresses = entry->addresses, .without_stack = &entry->site, .kind = kind};
    return entry;
}

static struct site_entry *create_text_site(enum site_kind kind, const char *text)
{
    struct site_entry *entry = allocate_site(kind, strlen(text) + 1);
    if (entry)
        entry->site.text = memcpy(entry->addresses, text, strlen(text) + 1);
    return entry;
}

static struct site_entry *create_address_site(enum site_kind kind, const struct module_call *calls, size_t count)
{
    struct site_entry *entry = allocate_site(kind, count * sizeof *entry->addresses);
    if (!entry)
        return NULL;
    size_t index = 0;
    while (index < count &&
           init_code_address(&entry->addresses[index], calls[index].module, calls[index].return_address))
        index++;
    if (index == count) {
        entry->site.address_count = (uint8_t)count;
        entry->site.text = entry->addresses[count - 1].text;
        return entry;
    }
    while (index-- > 0)
        free_metadata((char *)entry->addresses[index].text, strlen(entry->addresses[index].text) + 1);
    free_metadata(entry, sizeof *entry + count * sizeof *entry->addresses);
    return NULL;
}

static const struct site_entry *insert_site(struct site_entry *entry, uint64_t hash)
{
    if (entry) {
        entry->hash = hash;
        insert_table_entry(get_site_bucket(hash), &entry->entry);
    }
    return entry;
}

/* Drops the start of a file name that does not fit SITE_CAPACITY. */
static const char *truncate_file_name(struct location location)
{
    const char *file = location.pointer;
    size_t length = strlen(file), max_length = SITE_CAPACITY - (location.line ? sizeof ":2147483647" : 1);
    return file + (length - min_size(length, max_length));
}

void format_location(struct location location, char text[SITE_CAPACITY])
{
    if (location.line < 0)
        (void)snprintf(text, SITE_CAPACITY, "%s", intern_site_or_other(location)->text);
    else
        (void)snprintf(text, SITE_CAPACITY, location.line ? "%s:%d" : "%s", truncate_file_name(location),
                       location.line);
}

COLD static struct site_entry *create_source_site(struct location location)
{
    char text[SITE_CAPACITY];
    format_location(location, text);
    struct site_entry *entry = create_text_site(SITE_SOURCE_LINE, text);
    if (entry) {
        entry->site.file_length = (uint16_t)strlen(truncate_file_name(location));
        entry->location = is_constant_address(location.pointer) ? location : (struct location){};
        add_relaxed(&source_site_count, 1);
    }
    return entry;
}

/* A forked child may have inherited the lock of dl_iterate_phdr() held. dladdr() is safe there, but gives no path. */
COLD static struct site_entry *create_return_address_site(struct location location)
{
    struct module_call call = {.return_address = (uintptr_t)location.pointer};
    struct module unidentified = {.name = "?", .file_id = ""};
    Dl_info info;
    if (is_constant_address(location.pointer)) {
        call.module = find_module(call.return_address - 1);
    } else if (get_fork_depth() == 0) {
        update_unloaded_modules();
        call.module = find_module(call.return_address - 1);
    }
    if (!call.module && dladdr(location.pointer, &info) && info.dli_fname) {
        unidentified.name = basename(info.dli_fname);
        unidentified.bias = (uintptr_t)info.dli_fbase;
    }
    call.module = call.module ? call.module : &unidentified;
    struct site_entry *entry = create_address_site(SITE_RETURN_ADDRESS, &call, 1);
    if (entry)
        entry->location = location;
    return entry;
}

NOINLINE static const struct site_entry *find_or_add_site(struct location location)
{
    if (location.line == LINE_OF_RETURN_ADDRESS) {
        uint64_t hash = mix_hash(0, (uintptr_t)location.pointer);
        const struct site_entry *entry = find_site(hash, SITE_RETURN_ADDRESS, NULL);
        return entry ? entry : insert_site(create_return_address_site(location), hash);
    }
    const char *file = truncate_file_name(location);
    uint64_t hash = mix_hash(hash_bytes(file, strlen(file)), (unsigned)location.line);
    const struct site_entry *entry = find_site(hash, SITE_SOURCE_LINE, file);
    if (entry || load_relaxed(&source_site_count) >= MAX_SOURCE_SITE_COUNT)
        return entry;
    return insert_site(create_source_site(location), hash);
}

const struct site *intern_site(struct location location)
{
    if (location.line == LINE_OF_SITE)
        return location.pointer;
    size_t index = hash_to_index((uintptr_t)location.pointer + ((uint64_t)location.line << 20), SITE_CACHE_BITS);
    const struct site_entry *entry = load_acquire(&site_cache[index]);
    if (entry && entry->location.pointer == location.pointer && entry->location.line == location.line)
        return &entry->site;
    if (!(entry = find_or_add_site(location)))
        return load_relaxed(&source_site_count) >= MAX_SOURCE_SITE_COUNT ? &other_site : NULL;
    if (entry->location.pointer == location.pointer)
        store_release(&site_cache[index], entry);
    return &entry->site;
}

const struct site *intern_site_or_other(struct location location)
{
    const struct site *site = location.pointer ? intern_site(location) : NULL;
    return site ? site : &other_site;
}

const struct site *intern_program_site(const struct module_call *calls, size_t count)
{
    ASSERT(count > 0 && count <= MAX_SITE_ADDRESS_COUNT);
    uint64_t hash = hash_bytes(calls, count * sizeof *calls);
    const struct site_entry *entry = find_site(hash, SITE_PROGRAM, NULL);
    entry = entry ? entry : insert_site(create_address_site(SITE_PROGRAM, calls, count), hash);
    return entry ? &entry->site : NULL;
}

const struct site *intern_runtime_site(const char *library)
{
    uint64_t hash = hash_bytes(library, strlen(library));
    const struct site_entry *entry = find_site(hash, SITE_RUNTIME, NULL);
    entry = entry ? entry : insert_site(create_text_site(SITE_RUNTIME, library), hash);
    return entry ? &entry->site : NULL;
}
