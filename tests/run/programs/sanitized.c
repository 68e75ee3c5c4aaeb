/* Built with a sanitizer. Prints its arguments, which must survive the restart without the shim. */
#include <stdio.h>

int main(int, char **arguments)
{
    for (; *arguments; arguments++)
        puts(*arguments);
}
