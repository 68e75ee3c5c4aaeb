/* Allocates one block of each kind and argv[1] small blocks, and then raises SIGTRAP. */
#include "support.h"

/* The library defines these names too, and the script must not confuse them with the program's. */
struct span {
    char unused;
} span;
struct record {
    char unused;
} record;
static int span_tree_root;

double *pressure, *on_device;
char *large, *inner, *empty, *released, *unprintable, *untracked, outside[100];

int main(int argc, char **argv)
{
    struct mock *gpu = create_mock("gpu:1", (struct mock_options){.type = STOW_MEMORY_DEVICE});
    stow_step();
    stow_step();
    stow_region_push("setup");
    pressure = stow_retain(stow_alloc_at(stow_host(), "pressure", 800, "solver.c", 88));
    stow_region_pop();
    stow_step();

    on_device = stow_alloc(get_mock_space(gpu), "on device", 4096);
    large = stow_alloc(stow_space_child(stow_host(), "mesh"), "large", 3 * MIB);
    inner = large + 1000;
    stow_adopt(stow_host(), "inner", inner, 50, NULL, NULL);
    stow_adopt(stow_host(), "outside", outside, sizeof outside, NULL, NULL);
    stow_keep(empty = stow_alloc(stow_host(), "empty", 0));
    unprintable = stow_alloc(stow_host(), "a\033[2J\n\"%s\xff", 1);
    untracked = malloc(10);
    for (long count = argc > 1 ? strtol(argv[1], NULL, 10) : 0; count > 0; count--)
        stow_alloc(stow_host(), "small", 8);
    stow_release(released = stow_alloc(stow_host(), "released", 5000));

    /* Destroy the header, on which the commands must not depend. */
    memset((char *)pressure - sizeof(stow_header), 0, sizeof(stow_header));
    raise(SIGTRAP);
    return span_tree_root;
}
