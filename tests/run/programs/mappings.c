/* Leaves anonymous mappings. A comment "remains: COUNT BYTES" gives the expected remainder of its line's mapping. */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE ((size_t)4096)
#define READ_WRITE (PROT_READ | PROT_WRITE)
#define PRIVATE (MAP_PRIVATE | MAP_ANONYMOUS)
#define MAP(size) ((char *)mmap(NULL, size, READ_WRITE, PRIVATE, -1, 0))

static void *volatile sink;

static void *remap_repeatedly(void *unused)
{
    for (int i = 0; i < 2000; i++) {
        char *data = mremap(MAP(PAGE), PAGE, 3 * PAGE, MREMAP_MAYMOVE);
        munmap(data + PAGE, PAGE);
        munmap(data, 3 * PAGE);
    }
    return unused;
}

static void map_each_step(void)
{
    for (int step = 0; step < 100; step++) {
        memset(MAP(64 * PAGE), 1, 64 * PAGE); /* site: grow */
        usleep(10);
    }
}

int main(int argc, char **argv)
{
    if (argc > 1) {
        map_each_step();
        return 0;
    }
    sink = MAP(5000);                                                            /* remains: 1 5000 */
    sink = mmap64(NULL, 2 * PAGE, PROT_READ, MAP_SHARED | MAP_ANONYMOUS, -1, 0); /* remains: 1 8192 */
    munmap(MAP(5000), 5000);
    sink = mmap(NULL, 700, READ_WRITE, MAP_PRIVATE, open("/dev/zero", O_RDWR), 0); /* remains: 1 700 */

    char *split = MAP(10 * PAGE); /* remains: 2 24576 */
    munmap(split, 1);
    munmap(split + 4 * PAGE, 3 * PAGE);
    int failure_count = munmap(split + PAGE + 1, PAGE);

    char *moved = MAP(PAGE);
    moved = mremap(moved, PAGE, 100 * PAGE, MREMAP_MAYMOVE); /* remains: 1 409600 */
    failure_count += mremap(moved, 100 * PAGE, (size_t)1 << 60, 0) == MAP_FAILED;

    int file = open(argv[0], O_RDONLY);
    char *covered = MAP(4 * PAGE);                                      /* remains: 1 8192 */
    sink = mmap(covered, PAGE, READ_WRITE, PRIVATE | MAP_FIXED, -1, 0); /* remains: 1 4096 */
    sink = mmap(covered + PAGE, PAGE, PROT_READ, MAP_PRIVATE | MAP_FIXED, file, 0);
    sink = mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, file, 0);

    char *reserved = mmap(NULL, (size_t)1 << 36, PROT_NONE, PRIVATE | MAP_NORESERVE, -1, 0);
    mprotect(reserved + PAGE, PAGE, READ_WRITE); /* remains: 1 4096 */
    mprotect(reserved, 5 * PAGE, READ_WRITE);    /* remains: 2 16384 */

    free(sink = malloc(64 << 20));
    pthread_t threads[3];
    for (int i = 0; i < 3; i++)
        pthread_create(&threads[i], NULL, remap_repeatedly, NULL);
    if (fork() == 0)
        _exit(munmap(MAP(PAGE), PAGE));
    wait(NULL);
    for (int i = 0; i < 3; i++)
        pthread_join(threads[i], NULL);
    printf("%d\n", failure_count);
}
