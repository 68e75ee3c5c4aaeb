/* The table of reference-counted strings, and stow_intern(). */
#include "accounting/accounting.h"

#include <stowage/intern.h>

static struct shared_string *string_table;

static size_t get_entry_size(size_t length)
{
    return sizeof(struct shared_string) + length + 1;
}

struct shared_string *find_shared_string(const char *string)
{
    ASSERT_LOCKED(LOCK_GROUPS);
    struct shared_string *entry;
    unsigned length = (unsigned)strlen(string);
    HASH_FIND(hh, string_table, string, length, entry);
    return entry;
}

static struct shared_string *add_shared_string(const char *string)
{
    unsigned length = (unsigned)strlen(string);
    struct shared_string *entry = allocate_metadata(get_entry_size(length));
    if (!entry)
        return NULL;
    memcpy(entry->chars, string, length);
    HASH_ADD_KEYPTR(hh, string_table, entry->chars, length, entry);
    if (IS_IN_HASH_TABLE(entry))
        return entry;
    free_metadata(entry, get_entry_size(length));
    return NULL;
}

const char *acquire_shared_string(const char *string)
{
    struct shared_string *entry = find_shared_string(string);
    if (!entry)
        entry = add_shared_string(string);
    if (!entry)
        return NULL;
    entry->ref_count++;
    return entry->chars;
}

void release_shared_string(const char *string)
{
    ASSERT_LOCKED(LOCK_GROUPS);
    struct shared_string *entry = string ? get_shared_string_entry(string) : NULL;
    if (!entry || --entry->ref_count > 0)
        return;
    HASH_DELETE(hh, string_table, entry);
    free_metadata(entry, get_entry_size(entry->hh.keylen));
}

bool is_interned_string(const char *string)
{
    /* Entries are aligned to CACHE_LINE, which rules out nearly every other pointer without taking the lock. */
    if ((uintptr_t)string % CACHE_LINE != offsetof(struct shared_string, chars) % CACHE_LINE)
        return false;
    acquire_lock(LOCK_GROUPS);
    const struct shared_string *entry = find_shared_string(string);
    bool is_interned = entry && entry->chars == string && entry->is_interned;
    release_lock(LOCK_GROUPS);
    return is_interned;
}

const char *stow_intern(const char *text)
{
    if (!text) {
        set_last_error(STOW_ERR_INVALID, "cannot intern a string: text is NULL");
        return NULL;
    }
    acquire_lock(LOCK_GROUPS);
    const char *copy = acquire_shared_string(text);
    if (copy)
        get_shared_string_entry(copy)->is_interned = true;
    release_lock(LOCK_GROUPS);
    if (!copy)
        set_last_error(STOW_ERR_NOMEM, "cannot intern \"%.200s\": out of memory", text);
    return copy;
}

struct shared_string *get_next_shared_string(const struct shared_string *entry)
{
    ASSERT_LOCKED(LOCK_GROUPS);
    return entry ? entry->hh.next : string_table;
}

const char *truncate_with_ellipsis(const char *string, char *buffer, size_t capacity)
{
    if (strnlen(string, capacity) < capacity)
        return string;
    size_t length = find_utf8_boundary(string, capacity - sizeof "...");
    memcpy(buffer, string, length);
    memcpy(buffer + length, "...", sizeof "...");
    return buffer;
}
