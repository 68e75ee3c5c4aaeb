/* Reads the two tool variables as Kokkos 3.7 and later do, and prints their values. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(void)
{
    const char *old = getenv("KOKKOS_PROFILE_LIBRARY"), *new = getenv("KOKKOS_TOOLS_LIBS");
    printf("%s %s\n", old ? basename(old) : "-", new ? basename(new) : "-");
}
