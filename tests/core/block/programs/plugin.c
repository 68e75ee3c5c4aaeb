/* A plugin that loads Stowage into a program that does not link it. */
#include <stowage/stowage.h>

static void *retained_block;

int allocate_and_release(void)
{
    void *block = stow_alloc(stow_host(), "plugin work", 100);
    return block && stow_release(block) == STOW_OK;
}

int leak_blocks(void)
{
    return stow_alloc(stow_host(), "plugin state", 100) && (stow_alloc)(stow_host(), "bare state", 8);
}

int retain_until_unload(void)
{
    if (!retained_block)
        retained_block = stow_alloc(stow_host(), "plugin state", 100);
    return retained_block != NULL;
}

__attribute__((destructor)) static void release_at_unload(void)
{
    stow_release(retained_block);
}
