/* Calls malloc from more sites than a recording can name, then leaks a block. */
#include <stdio.h>
#include <stdlib.h>

static void *volatile sink;

void call_malloc_from_many_sites(void);
__asm__(".pushsection .text\n"
        "call_malloc_from_many_sites:\n"
        "    push %rax\n"
        ".rept 66000\n"
        "    mov $8, %edi; call malloc@PLT\n"
        "    mov %rax, %rdi; call free@PLT\n"
        ".endr\n"
        "    pop %rax; ret\n"
        ".popsection");

int main(void)
{
    call_malloc_from_many_sites();
    /* Allocates the buffer of stdout, which must still be attributed to libc. */
    puts("done");
    sink = malloc(1000);
    return 0;
}
