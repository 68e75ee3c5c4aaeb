/* Fuzzes the reader and the report with dumps and recordings, and checks that the report is consistent. */
#include <ctype.h>

#include "properties.h"
#include "report/job_report.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t capacity);

static void check_text(const struct report *report)
{
    char *text;
    size_t length;
    FILE *out = open_memstream(&text, &length);
    print_report(out, report, ALL_ROWS);
    fclose(out);
    CHECK(is_terminal_safe(text) && strlen(text) == length);
    free(text);
}

static json_t *encode_copies(const struct profile *profile, int copy_count)
{
    struct analysis analysis = analyze_growth(profile);
    struct report report = {};
    for (int i = 0; i < copy_count; i++)
        add_to_report(&report, &analysis);
    free_arena(&analysis.arena);
    finish_report(&report);
    json_t *json = encode_report(&report, NULL);
    if (copy_count > 1)
        check_text(&report);
    free_report(&report);
    return json;
}

/* Returns the JSON report on `copy_count` copies of the file `bytes`, or NULL if the file is rejected. */
static json_t *build_report(const char *bytes, size_t size, int copy_count)
{
    struct profile profile = {};
    struct read_error error = {};
    FILE *in = fmemopen((void *)bytes, size, "r");
    bool is_valid = read_profile(&profile, in, &error);
    CHECK(is_valid || error.message[0]);
    json_t *json = is_valid ? encode_copies(&profile, copy_count) : NULL;
    free_profile(&profile);
    free_call_stacks();
    fclose(in);
    return json;
}

static json_int_t get_integer(const json_t *object, const char *key)
{
    const json_t *value = json_object_get(object, key);
    CHECK(json_is_integer(value) && json_integer_value(value) >= 0);
    return json_integer_value(value);
}

/* Sums `key` over the items of `list`. Saturates, as the sums in the report do. */
static uint64_t sum_list(const json_t *report, const char *list, const char *key)
{
    uint64_t sum = 0;
    const json_t *items = json_object_get(report, list);
    CHECK(json_is_array(items));
    for (size_t i = 0; i < json_array_size(items); i++)
        sum = min_u64(sum + (uint64_t)get_integer(json_array_get(items, i), key), INT64_MAX);
    return sum;
}

/* Merging two ranks adds up their live blocks, but not their peaks or steps. */
static void check_merging(const json_t *one, const json_t *two)
{
    CHECK(get_integer(one, "ranks") == 1 && get_integer(two, "ranks") == 2);
    CHECK(get_integer(one, "steps") == get_integer(two, "steps"));
    CHECK(json_equal(json_object_get(one, "peak"), json_object_get(two, "peak")));
    CHECK(min_u64(2 * sum_list(one, "live", "bytes"), INT64_MAX) == sum_list(two, "live", "bytes"));
    CHECK(min_u64(2 * sum_list(one, "live", "count"), INT64_MAX) == sum_list(two, "live", "count"));
    CHECK(2 * sum_list(one, "growing", "ranks") == sum_list(two, "growing", "ranks"));
}

static void check_growth(const json_t *report)
{
    const json_t *growing = json_object_get(report, "growing");
    for (size_t i = 0; i < json_array_size(growing); i++) {
        const json_t *series = json_array_get(growing, i), *rate = json_object_get(series, "bytes_per_step");
        CHECK(get_integer(series, "since_step") <= get_integer(report, "steps"));
        CHECK(json_is_null(rate) || json_number_value(rate) > 0 ||
              json_number_value(json_object_get(series, "blocks_per_step")) > 0);
        CHECK(i == 0 ||
              get_integer(series, "gained_bytes") <= get_integer(json_array_get(growing, i - 1), "gained_bytes"));
    }
}

/* A dump without `kind` needs no `end` line, so a truncated last line is what marks it as unfinished. */
static bool has_kind_key(const char *bytes, size_t size)
{
    json_t *first = json_loadb(bytes, size, JSON_DISABLE_EOF_CHECK, NULL);
    bool has_kind = json_is_string(json_object_get(first, "kind"));
    json_decref(first);
    return has_kind;
}

/* CRLF line endings, blank lines, unknown line types and a truncated last line must not change `report`. */
static void check_reformatting(const char *bytes, size_t size, const json_t *report)
{
    char *reformatted;
    size_t length;
    FILE *out = open_memstream(&reformatted, &length);
    for (size_t i = 0; i < size; i++) {
        if (bytes[i] == '\n')
            fputs("\r\n \r", out);
        fputc(bytes[i], out);
    }
    const char *end = bytes + size, *last;
    while (end > bytes && isspace((unsigned char)end[-1]))
        end--;
    last = memrchr(bytes, '\n', (size_t)(end - bytes));
    json_t *last_line = last ? json_loadb(last, (size_t)(end - last), 0, NULL) : NULL;
    if (json_is_object(last_line))
        fputs("\n{\"type\":\"of a later release\",\"step\":1}", out);
    if (json_is_object(last_line) && has_kind_key(bytes, size))
        fputs("\n{\"type\":\"end\",\"st", out);
    fclose(out);
    json_t *second_report = build_report(reformatted, length, 1);
    CHECK(json_equal(report, second_report));
    json_decref(last_line);
    json_decref(second_report);
    free(reformatted);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    json_t *one = size > 0 ? build_report((const char *)data, size, 1) : NULL;
    if (!one)
        return 0;
    json_t *two = build_report((const char *)data, size, 2);
    check_merging(one, two);
    check_growth(one);
    check_reformatting((const char *)data, size, one);
    json_decref(one);
    json_decref(two);
    return 0;
}

/* Replaces the bytes from `start` up to `end`. Returns the new size, or `size` if `capacity` is too small. */
static size_t replace_range(char *text, size_t size, size_t capacity, size_t start, size_t end, const char *replacement)
{
    size_t length = strlen(replacement), new_size = size - (end - start) + length;
    if (new_size > capacity)
        return size;
    memmove(text + start + length, text + end, size - end);
    memmove(text + start, replacement, length); // NOLINT(bugprone-not-null-terminated-result)
    return new_size;
}

/* A random byte usually just invalidates the JSON, so most mutations change a number or an entire line. */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed)
{
    char *text = (char *)data, number[24];
    int mutation = rand_r(&seed) % 8;
    if (size == 0 || mutation < 2)
        return LLVMFuzzerMutate(data, size, capacity);
    size_t start = (size_t)rand_r(&seed) % size, end;
    if (mutation < 6) {
        while (start < size && !isdigit(data[start]))
            start++;
        while (start > 0 && isdigit(data[start - 1]))
            start--;
        for (end = start; end < size && isdigit(data[end]);)
            end++;
        snprintf(number, sizeof number, "%llu",
                 (1ULL << rand_r(&seed) % (mutation < 4 ? 8 : 62)) - (unsigned)rand_r(&seed) % 2);
        return replace_range(text, size, capacity, start, end, number);
    }
    while (start > 0 && text[start - 1] != '\n')
        start--;
    const char *newline = memchr(text + start, '\n', size - start);
    end = newline ? (size_t)(newline + 1 - text) : size;
    char *line = strndup(text + start, mutation == 6 ? end - start : 0);
    size = replace_range(text, size, capacity, start, mutation == 6 ? start : end, line);
    free(line);
    return size;
}
