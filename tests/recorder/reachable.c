/* Usage: reachable ORPHAN_COUNT. Exits with eight reachable blocks and ORPHAN_COUNT orphans, each with its own label.
 */
#include <stdio.h>
#include <stdlib.h>
#include <stowage/stowage.h>

void *volatile blocks[8];

[[gnu::noinline]] static void *allocate_labelled_block(const char *prefix, size_t index)
{
    char label[32];
    (void)snprintf(label, sizeof label, "%s%zu", prefix, index);
    return stow_alloc(stow_host(), label, 100 * (index + 1));
}

int main(int, char **argv)
{
    for (size_t i = 0; i < strtoul(argv[1], NULL, 10); i++)
        allocate_labelled_block("lost", i);
    for (size_t i = 0; i < 8; i++)
        blocks[i] = allocate_labelled_block("held", i);
}
