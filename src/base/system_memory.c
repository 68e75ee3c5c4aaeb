/* The limits that the kernel places on memory: vm.max_map_count, cgroups and the size of the node. */
#include "base/base.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/interceptor.h"

char *read_file_prefix(const char *path, char *buffer, size_t capacity)
{
    PRESERVE_ERRNO();
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    ssize_t length = fd < 0 ? 0 : read(fd, buffer, capacity - 1);
    buffer[length > 0 ? length : 0] = '\0';
    if (fd >= 0)
        close(fd);
    return buffer;
}

/* A call that splits a mapping fails slightly below the limit, and other threads may change the count meanwhile. */
#define MAPPING_LIMIT_MARGIN 8

static size_t read_max_map_count(void)
{
    char buffer[32];
    return strtoull(read_file_prefix("/proc/sys/vm/max_map_count", buffer, sizeof buffer), NULL, 10);
}

static size_t count_process_mappings(void)
{
    char buffer[1024];
    size_t line_count = 0;
    int fd = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return 0;
    for (ssize_t length; (length = read(fd, buffer, sizeof buffer)) > 0;)
        while (length-- > 0)
            line_count += buffer[length] == '\n';
    close(fd);
    return line_count;
}

bool describe_mapping_limit(char *cause, size_t capacity)
{
    PRESERVE_ERRNO();
    size_t limit = read_max_map_count();
    bool is_reached = limit > 0 && count_process_mappings() + MAPPING_LIMIT_MARGIN >= limit;
    if (is_reached)
        (void)snprintf(cause, capacity, "the process has reached the vm.max_map_count limit of %zu mappings", limit);
    return is_reached;
}

/* Sufficient for the required lines, which appear early in their files. */
#define FILE_BUFFER_SIZE (4 * KIB)

/* The file names of one cgroup version, from the kernel's Documentation/admin-guide/cgroup-v*. */
struct cgroup_layout {
    const char *mount, *limit_file, *usage_file;
    const char *page_cache_keys[2]; /* Keys in memory.stat for the page cache, which is reclaimable. */
};

static const struct cgroup_layout cgroup_v1 = {"/sys/fs/cgroup/memory",
                                               "memory.limit_in_bytes",
                                               "memory.usage_in_bytes",
                                               {"total_inactive_file ", "total_active_file "}};
static const struct cgroup_layout cgroup_v2 = {
    "/sys/fs/cgroup", "memory.max", "memory.current", {"inactive_file ", "active_file "}};

/* Returns `contents`, which is empty if the file cannot be read. */
static char *read_system_file(char contents[FILE_BUFFER_SIZE], const char *mount, const char *cgroup, const char *name)
{
    const char *root = get_settings()->system_root ? get_settings()->system_root : "";
    int length = snprintf(contents, FILE_BUFFER_SIZE, "%s%s%s/%s", root, mount, cgroup, name);
    return read_file_prefix((size_t)length < FILE_BUFFER_SIZE ? contents : "", contents, FILE_BUFFER_SIZE);
}

size_t parse_keyed_value(const char *key, const char *contents)
{
    for (const char *line = contents; *line; line += strcspn(line, "\n"), line += *line != '\0') {
        const char *digits = skip_prefix(key, line);
        if (!digits)
            continue;
        digits += strspn(digits, " \t");
        if (*digits < '0' || *digits > '9')
            return SIZE_MAX;
        char *end;
        size_t value = strtoull(digits, &end, 10), unit = skip_prefix(" kB", end) ? KIB : 1;
        /* cgroup v1 represents "no limit" as a value near 2^63. */
        return value < MAX_FILE_VALUE / unit ? value * unit : SIZE_MAX;
    }
    return SIZE_MAX;
}

/* Parses lines of "NUMBER:CONTROLLERS:PATH". If both versions are mounted, v1 has the memory controller. */
static const struct cgroup_layout *find_memory_cgroup(char *contents, char cgroup[CGROUP_CAPACITY])
{
    const struct cgroup_layout *found = NULL;
    for (char *line; found != &cgroup_v1 && (line = strsep(&contents, "\n"));) {
        struct string_slice number, rest, controllers, path, item;
        if (!split_slice(make_slice(line), ':', &number, &rest) || !split_slice(rest, ':', &controllers, &path) ||
            path.length >= CGROUP_CAPACITY)
            continue;
        const struct cgroup_layout *candidate = controllers.length == 0 ? &cgroup_v2 : NULL;
        while (pop_list_item(&controllers, &item))
            candidate = is_slice_equal(item, "memory") ? &cgroup_v1 : candidate;
        if (candidate) {
            (void)snprintf(cgroup, CGROUP_CAPACITY, "%.*s", (int)path.length, path.start);
            found = candidate;
        }
    }
    return found;
}

static size_t subtract_saturating(size_t value, size_t amount)
{
    return amount == SIZE_MAX ? value : value - min_size(amount, value);
}

static void apply_cgroup_limit(struct node_memory *memory, const struct cgroup_layout *layout, const char *cgroup,
                               char contents[FILE_BUFFER_SIZE])
{
    size_t limit = parse_keyed_value("", read_system_file(contents, layout->mount, cgroup, layout->limit_file));
    if (limit == SIZE_MAX)
        return;
    /* Among equal limits, report the outermost cgroup: more ranks share it, so it is reached first. */
    if (limit <= memory->limit) {
        memory->limit = limit;
        (void)snprintf(memory->cgroup, sizeof memory->cgroup, "%s", *cgroup ? cgroup : "/");
    }
    size_t used = parse_keyed_value("", read_system_file(contents, layout->mount, cgroup, layout->usage_file));
    read_system_file(contents, layout->mount, cgroup, "memory.stat");
    for (size_t i = 0; used != SIZE_MAX && i < COUNT_OF(layout->page_cache_keys); i++)
        used = subtract_saturating(used, parse_keyed_value(layout->page_cache_keys[i], contents));
    memory->headroom = min_size(memory->headroom, subtract_saturating(limit, used));
}

/*
 * Applies the limit of every ancestor cgroup, because Slurm places a task below the cgroups that carry the job's
 * limits. That also covers a container, whose cgroup is mounted as the root.
 */
void read_node_memory(struct node_memory *memory)
{
    char contents[FILE_BUFFER_SIZE], cgroup[CGROUP_CAPACITY];
    PRESERVE_ERRNO();
    read_system_file(contents, "/proc", "", "meminfo");
    *memory = (struct node_memory){parse_keyed_value("MemTotal:", contents),
                                   parse_keyed_value("MemAvailable:", contents), ""};
    const struct cgroup_layout *layout =
        find_memory_cgroup(read_system_file(contents, "/proc", "/self", "cgroup"), cgroup);
    for (char *end = layout ? strchr(cgroup, '\0') : NULL; end; end = strrchr(cgroup, '/')) {
        *end = '\0';
        apply_cgroup_limit(memory, layout, cgroup, contents);
    }
}
