/* Reads the state of the process from /proc, and writes the `resident` and `node` lines. */
#include "recorder/recorder.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <stowage/lookup.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* The number of fields in /proc/PID/stat from `state` to `num_threads`. */
constexpr int FIELDS_BEFORE_THREADS = 17;

static uint64_t parse_number_after_fields(const char *contents, int fields)
{
    for (; contents && fields > 0; fields--)
        contents = strchr(contents + 1, ' ');
    return contents ? strtoull(contents, NULL, 10) : 0;
}

/*
 * A /proc file that stays open, because each open() briefly takes the lowest free descriptor, which the program may
 * expect to get. `identity` detects that the program has closed `fd`.
 */
struct proc_file {
    const char *path;
    int fd;
    struct stat identity;
};

static const char *reread_proc_file(struct proc_file *file, char *contents, size_t capacity)
{
    struct stat now;
    if (fstat(file->fd, &now) != 0 || now.st_dev != file->identity.st_dev || now.st_ino != file->identity.st_ino)
        fstat(file->fd = open_high_descriptor(file->path, O_RDONLY), &file->identity);
    ssize_t length = pread(file->fd, contents, capacity - 1, 0);
    contents[length > 0 ? length : 0] = '\0';
    return contents;
}

uint64_t read_resident_bytes(void)
{
    static struct proc_file file = {"/proc/self/statm", .fd = -1};
    char contents[128] = "";
    return parse_number_after_fields(reread_proc_file(&file, contents, sizeof contents), 1) * (uint64_t)getpagesize();
}

static uint64_t parse_status_size(const char *key, const char *contents)
{
    size_t value = parse_keyed_value(key, contents);
    return value == SIZE_MAX ? 0 : value;
}

/* getrusage() is unsuitable, because its peak includes the image that exec replaced. */
struct resident_sizes read_resident_sizes(void)
{
    static struct proc_file file = {"/proc/self/status", .fd = -1};
    static char contents[16 * KIB]; /* The "Groups:" line comes first, and can be long. */
    reread_proc_file(&file, contents, sizeof contents);
    return (struct resident_sizes){parse_status_size("VmHWM:", contents),
                                   parse_status_size("RssFile:", contents) + parse_status_size("RssShmem:", contents)};
}

bool is_last_running_thread(void)
{
    char contents[512];
    /* /proc/self/exe is readable while the main thread is alive, and testing it needs no descriptor. */
    if (readlink("/proc/self/exe", contents, 1) > 0)
        return false;
    read_file_prefix("/proc/self/stat", contents, sizeof contents);
    const char *name_end = strrchr(contents, ')');
    /* The thread count includes the zombie main thread. */
    return name_end && strncmp(name_end, ") Z", 3) == 0 &&
           parse_number_after_fields(name_end + 2, FIELDS_BEFORE_THREADS) == 2;
}

/* Bytes that the tag and guard add to an intercepted block. */
constexpr size_t TAG_OVERHEAD_BYTES = 16;

/* Resident metadata is recounted when the peak RSS has risen by 1/64. */
constexpr uint64_t METADATA_RECOUNT_DIVISOR = 64;

/* The maximum usage of one space, or the sum of those maximums. */
struct host_usage {
    size_t live, count, reserved;
};

/* The maximum usage of each host-memory space since the last RSS check. Extra spaces share the last entry. */
static struct host_usage max_usages[8];
static const stow_space *usage_spaces[COUNT_OF(max_usages)];

static struct {
    uint64_t peak, blocks, stowage;
    uint64_t metadata, peak_at_recount;
} peak_breakdown;

void track_host_space_usage(const stow_space *space)
{
    if (space->parent || space->type > STOW_MEMORY_PINNED)
        return;
    size_t i = 0;
    while (i + 1 < COUNT_OF(max_usages) && usage_spaces[i] && usage_spaces[i] != space)
        i++;
    usage_spaces[i] = space;
    stow_usage usage;
    stow_space_usage(space, &usage);
    if (usage.live_bytes >= max_usages[i].live)
        max_usages[i] = (struct host_usage){usage.live_bytes, usage.live_count, usage.reserved_bytes};
}

static void add_resident_bytes(uintptr_t start, size_t size, void *sum)
{
    unsigned char residency[KIB];
    size_t page_size = (size_t)getpagesize();
    for (size_t offset = 0; offset < size; offset += sizeof residency * page_size) {
        size_t length = min_size(size - offset, sizeof residency * page_size);
        if (mincore((void *)(start + offset), length, residency) != 0)
            return;
        for (size_t i = 0; i * page_size < length; i++)
            *(uint64_t *)sum += residency[i] & 1 ? page_size : 0;
    }
}

static uint64_t get_resident_metadata_bytes(uint64_t peak)
{
    if (peak > peak_breakdown.peak_at_recount + peak_breakdown.peak_at_recount / METADATA_RECOUNT_DIVISOR) {
        peak_breakdown.peak_at_recount = peak;
        peak_breakdown.metadata = 0;
        acquire_lock(LOCK_METADATA);
        for_each_metadata_mapping(add_resident_bytes, &peak_breakdown.metadata);
        release_lock(LOCK_METADATA);
    }
    return peak_breakdown.metadata;
}

/* Subtracts `requested` from `*remaining`, stopping at 0. Returns the amount subtracted. */
static uint64_t subtract_up_to(uint64_t *remaining, uint64_t requested)
{
    uint64_t amount = min_size(requested, *remaining);
    *remaining -= amount;
    return amount;
}

/*
 * Divides the peak RSS among its consumers. Blocks and idle pool memory may be untouched, so each gets at most what
 * remains after the parts that were measured more reliably.
 */
static void attribute_resident_peak(struct resident_sizes sizes, struct host_usage host)
{
    uint64_t remaining = sizes.peak;
    subtract_up_to(&remaining, sizes.file_backed);
    peak_breakdown.peak = sizes.peak;
    peak_breakdown.stowage = subtract_up_to(&remaining, get_resident_metadata_bytes(sizes.peak) +
                                                            (get_interceptor() ? TAG_OVERHEAD_BYTES * host.count : 0));
    peak_breakdown.blocks = subtract_up_to(&remaining, host.live);
    peak_breakdown.stowage += subtract_up_to(&remaining, host.reserved - min_size(host.live, host.reserved));
}

void write_resident_line(struct output_file *output, bool always)
{
    struct resident_sizes sizes = read_resident_sizes();
    struct host_usage host = {0};
    for (size_t i = 0; i < COUNT_OF(max_usages) && usage_spaces[i]; i++) {
        track_host_space_usage(usage_spaces[i]);
        host = (struct host_usage){host.live + max_usages[i].live, host.count + max_usages[i].count,
                                   host.reserved + max_usages[i].reserved};
        max_usages[i] = (struct host_usage){0};
        track_host_space_usage(usage_spaces[i]);
    }
    bool has_risen = sizes.peak > peak_breakdown.peak;
    if (has_risen)
        attribute_resident_peak(sizes, host);
    if (!has_risen && !(always && peak_breakdown.peak > 0))
        return;
    write_json_number(output, "{\"type\":\"resident\",\"peak_bytes\":", peak_breakdown.peak);
    write_json_number(output, ",\"blocks_bytes\":", peak_breakdown.blocks);
    write_json_number(output, ",\"stowage_bytes\":", peak_breakdown.stowage);
    write_output(output, "}\n");
}

void write_node_line(struct output_file *output)
{
    struct node_memory node;
    read_node_memory(&node);
    if (node.limit == SIZE_MAX)
        return;
    write_json_number(output, "{\"type\":\"node\",\"limit\":", node.limit);
    if (node.cgroup[0])
        write_json_string(output, ",\"cgroup\":", node.cgroup);
    write_output(output, "}\n");
}
