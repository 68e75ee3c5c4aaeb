/* A program that links only libc and Stowage. */
#include <stowage/stowage.h>

int main(void)
{
    void *block = stow_calloc(stow_space_get("sycl"), "grid", 1, 100);
    return !block || stow_release(block) != STOW_OK;
}
