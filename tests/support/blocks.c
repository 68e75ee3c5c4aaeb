#include "support.h"

/* Prime, so that a copy displaced by a power of two never matches. */
enum {
    PERIOD = 1021
};

/* A chunk is a multiple of PERIOD, so one chunk of the pattern applies at every chunk offset. */
static size_t get_chunk_size(size_t remaining_size)
{
    size_t max_size = (size_t)PERIOD * 256;
    return remaining_size < max_size ? remaining_size : max_size;
}

static unsigned char *allocate_chunk(size_t size)
{
    unsigned char *chunk = malloc(get_chunk_size(size) + 1);
    REQUIRE(chunk != NULL);
    return chunk;
}

static unsigned char *create_pattern_chunk(size_t size, unsigned seed)
{
    unsigned char *chunk = allocate_chunk(size);
    size_t length = get_chunk_size(size);
    uint64_t state = seed;
    for (size_t i = 0; i < length && i < PERIOD; i++)
        chunk[i] = (unsigned char)generate_random(&state);
    for (size_t offset = PERIOD; offset < length; offset *= 2)
        memcpy(chunk + offset, chunk, offset < length - offset ? offset : length - offset);
    return chunk;
}

void fill_pattern(void *ptr, size_t size, unsigned seed)
{
    unsigned char *chunk = create_pattern_chunk(size, seed);
    for (size_t offset = 0; offset < size; offset += get_chunk_size(size - offset))
        assert_ok(stow_copy((char *)ptr + offset, chunk, get_chunk_size(size - offset)));
    free(chunk);
}

void *allocate_filled_block(stow_space *space, const char *label, size_t size, unsigned seed)
{
    void *block = stow_alloc(space, label, size);
    REQUIRE(block != NULL);
    fill_pattern(block, size, seed);
    return block;
}

/* Frees `expected`. */
static void compare_contents(const char *ptr, size_t size, unsigned char *expected, const char *file, int line)
{
    unsigned char *actual = allocate_chunk(size);
    for (size_t offset = 0; offset < size; offset += get_chunk_size(size - offset)) {
        size_t length = get_chunk_size(size - offset);
        assert_status_at(stow_copy(actual, ptr + offset, length), STOW_OK, "reading", file, line);
        if (memcmp(actual, expected, length) == 0)
            continue;
        size_t i = 0;
        while (actual[i] == expected[i])
            i++;
        _ck_assert_failed(file, line, "contents", "byte %zu of %zu is %#x, not %#x", offset + i, size, actual[i],
                          expected[i]);
    }
    free(actual);
    free(expected);
}

void assert_filled_at(const void *ptr, size_t size, unsigned seed, const char *file, int line)
{
    compare_contents(ptr, size, create_pattern_chunk(size, seed), file, line);
}

void assert_all_bytes_at(const void *ptr, size_t size, int byte, const char *file, int line)
{
    compare_contents(ptr, size, memset(allocate_chunk(size), byte, get_chunk_size(size)), file, line);
}

void assert_live_at(const stow_space *space, size_t bytes, size_t count, const char *file, int line)
{
    stow_usage usage = get_usage(space);
    if (usage.live_bytes != bytes || usage.live_count != count)
        _ck_assert_failed(file, line, "usage", "%zu bytes live in %zu blocks, not %zu in %zu", usage.live_bytes,
                          usage.live_count, bytes, count);
}

stow_record get_record(const void *ptr)
{
    stow_record record;
    REQUIRE(stow_lookup(ptr, &record) == 1);
    return record;
}

stow_usage get_usage(const stow_space *space)
{
    stow_usage usage;
    assert_ok(stow_space_usage(space, &usage));
    return usage;
}

stow_usage get_label_usage(const stow_space *space, const char *label)
{
    stow_usage usage;
    assert_ok(stow_label_usage(space, label, &usage));
    return usage;
}
