#include "program.h"

const char *const space_names[3] = {FAMILY, FAMILY "-managed", FAMILY "-pinned"};

struct fill {
    void *ptr;
    int byte;
    size_t size;
};

static void run_fill_kernel(void *argument)
{
    struct fill *fill = argument;
    memset(sim_translate_address(fill->ptr), fill->byte, fill->size);
    free(fill);
}

void launch_fill(void *stream, void *ptr, int byte, size_t size)
{
    struct fill *fill = malloc(sizeof *fill);
    REQUIRE(fill != NULL);
    *fill = (struct fill){ptr, byte, size};
    sim_launch_kernel(stream, run_fill_kernel, fill);
}

bool is_filled_on_device(const void *ptr, int byte, size_t size)
{
    const unsigned char *bytes = sim_translate_address(ptr);
    return bytes[0] == byte && memcmp(bytes, bytes + 1, size - 1) == 0;
}
