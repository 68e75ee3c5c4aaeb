/* A library that calls Stowage without linking it, so its constructor can run before Stowage's. */
#include <stowage/stowage.h>

__attribute__((constructor)) static void allocate_early(void)
{
    stow_release(stow_alloc(stow_host(), "early", 10));
}

int main(void)
{
    return 0;
}
